// A group is the blocks that run one batch tile in one direction, for the fused time loops. It
// keeps the weights, passes the operand around and multiplies. There are two, with the same
// methods.
#pragma once

#include "cuda/recurrence/barrier.h"
#include "cuda/recurrence/product.h"
#include "cuda/recurrence/sequence.h"

namespace fastrnn::cuda {

// What a block and its threads own. A thread has V units of one sequence of the tile.
// Shared memory starts with the longest length in each 16 rows, then the slice's biases.
template <int V>
struct Seat {
  static constexpr int kBiasOffset = 128;

  const Scan& scan;
  int slice, direction, tile;
  int row, column, unit;  // in the tile, in the slice, and in the layer

  FASTRNN_INLINE explicit Seat(const Scan& of) : scan(of) {
    const int slices = scan.plan.slices, directions = scan.layer.directions;
    const int units = scan.plan.units;
    slice = block() % slices, direction = block() / slices % directions;
    tile = block() / slices / directions;
    row = thread() * V / units, column = thread() * V % units, unit = slice * units + column;
  }

  FASTRNN_INLINE bool owns() const {
    return row < scan.plan.tile_rows && unit < scan.layer.hidden &&
           tile * scan.plan.tile_rows + row < scan.layer.batch;
  }

  FASTRNN_INLINE Sequence sequence() const {
    return {scan.layer, direction, tile * int(scan.plan.tile_rows) + row, owns()};
  }

  static FASTRNN_INLINE int* longest() { return reinterpret_cast<int*>(shared_memory()); }
  static FASTRNN_INLINE float* biases() {
    return reinterpret_cast<float*>(shared_memory() + kBiasOffset);
  }
  FASTRNN_INLINE float* sums() const {
    return reinterpret_cast<float*>(shared_memory() + scan.plan.shared_sums);
  }

  // Returns the tile's longest length. The whole block calls it.
  FASTRNN_INLINE int measure() const {
    const int rows = scan.plan.tile_rows, bands = operand_rows(scan.plan) / 16;
    const int index = tile * rows + thread();
    const bool exists = thread() < rows && index < scan.layer.batch;
    // The shuffle moves bits untouched.
    int length = Sequence(scan.layer, 0, index, exists).length;
    for (int lanes = 8; lanes; lanes /= 2) {
      length = greater<int>(length, as_bits(shuffle_xor(as_float(length), lanes)));
    }
    sync_block();
    if (thread() % 16 == 0) longest()[thread() / 16] = length;
    sync_block();
    for (int band = 0; band < bands; ++band) length = greater(length, longest()[band]);
    return length;
  }

  // Adds the thread's results in N spans of the product: gates, or slices of its team.
  template <int N>
  FASTRNN_INLINE void gather(int first, Pack<float, V>* totals) const {
    const int stride = sums_stride(scan.plan.main), rows = scan.plan.tile_rows;
    const int units = scan.plan.units;
    const float* from = sums() + afresh(row) * stride + first * units + column;
#pragma unroll 1
    for (int fold = 0; fold < int(scan.plan.main.folds); ++fold, from += rows * stride) {
#pragma unroll
      for (int span = 0; span < N; ++span) {
        const auto part = *reinterpret_cast<const Pack<float, V>*>(from + span * units);
#pragma unroll
        for (int v = 0; v < V; ++v) totals[span].at[v] += part.at[v];
      }
    }
  }
};

// One block for up to 8 sequences. Each warp keeps its piece of the weights in registers, and what
// is left of it in shared memory; the operand never leaves the block.
template <class T>
struct OneBlock : Seat<1> {
  static constexpr int kVector = 1, kTiles = 3, kChunks = 4;
  static constexpr bool kAlone = true;  // it has one tile, and no barrier to hide loads behind

  Piece piece;
  Words held[kTiles][kChunks][2];
  Words* spare;  // (chunks past kChunks, kTiles, 2, 32 lanes)

  FASTRNN_INLINE explicit OneBlock(const Scan& of)
      : Seat<1>(of), piece(of.plan.main, thread() / 32) {
    const Product& product = scan.plan.main;
    if (piece.row) piece.tiles = piece.chunks = 0;
    const int lane = thread() % 32, left = greater(int(product.chunk_share) - kChunks, 0);
    spare = reinterpret_cast<Words*>(shared_memory() + scan.plan.shared_weights) +
            thread() / 32 * left * kTiles * kChunkFragments + lane;
    const Words* packed = fragments_at(scan, product, direction) + lane;
    const auto fragment = [&](int m, int chunk, int half) {
      const int at = (piece.chunk + chunk) * int(product.tiles) + piece.tile + m;
      return m < piece.tiles && chunk < piece.chunks ? packed[(at * 2 + half) * 32] : Words{};
    };
#pragma unroll
    for (int i = 0; i < kTiles * kChunks * 2; ++i) {
      held[i / 2 % kTiles][i / 2 / kTiles][i % 2] = fragment(i / 2 % kTiles, i / 2 / kTiles, i % 2);
    }
    for (int i = 0; i < (piece.chunks - kChunks) * kTiles * 2; ++i) {
      spare[i * 32] = fragment(i / 2 % kTiles, kChunks + i / 2 / kTiles, i % 2);
    }
    for (int i = thread(); i < product.chunks * 64; i += kThreads) operand(0)[i] = {};
  }

  FASTRNN_INLINE void arrive() {}
  FASTRNN_INLINE Words* operand(int) const {
    return reinterpret_cast<Words*>(shared_memory() + scan.plan.shared_operand);
  }

  FASTRNN_INLINE void multiply(int, int) {
    sync_block();
    const Words* from = operand(0) + piece.chunk * 64 + thread() % 32;
    float sum[kTiles][4] = {};
    const auto add = [&](int chunk, auto fragment) {
      const Words b = from[chunk * 64];
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const int half = i / kTiles, m = i % kTiles;
        mma(T{}, sum[m], fragment(m, half), b.at[2 * half], b.at[2 * half + 1]);
      }
    };
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk < piece.chunks) add(chunk, [&](int m, int half) { return held[m][chunk][half]; });
    }
#pragma unroll 1
    for (int chunk = kChunks; chunk < piece.chunks; ++chunk) {
      const Words* rest = spare + (chunk - kChunks) * kTiles * kChunkFragments;
      add(chunk, [&](int m, int half) { return rest[(m * 2 + half) * 32]; });
    }
#pragma unroll
    for (int m = 0; m < kTiles; ++m) {
      if (m < piece.tiles) piece.store(scan.plan.main, scan.plan.tile_rows, sums(), m, 0, sum[m]);
    }
    sync_block();
  }

  FASTRNN_INLINE void collect(int, bool wanted, Pack<float, 1>& total) {
    if (wanted) gather<1>(0, &total);
  }
};

// A block for each slice of the hidden units. They pass the operand through L2, in two buffers
// that take turns. In the step kernel, the end of the launch stands in for the barrier.
template <class T, int V>
struct ManyBlocks : Seat<V> {
  static constexpr int kVector = V;
  static constexpr bool kAlone = false;
  using Seat<V>::scan, Seat<V>::slice, Seat<V>::direction, Seat<V>::row, Seat<V>::column;

  const Words* fragments;

  FASTRNN_INLINE explicit ManyBlocks(const Scan& of) : Seat<V>(of) {
    const Product& product = scan.plan.main;
    fragments = fragments_at(scan, product, direction * scan.plan.slices + slice);
    if (!scan.plan.resident) return;
    Words* copy = reinterpret_cast<Words*>(shared_memory() + scan.plan.shared_weights);
    const int count = product.tiles * product.chunks * kChunkFragments;
#pragma unroll 8
    for (int i = thread(); i < count; i += kThreads) copy[i] = fragments[i];
    fragments = copy;
  }

  // Its index among all tiles and directions.
  FASTRNN_INLINE int group() const {
    return afresh(this->tile) * int(scan.layer.directions) + direction;
  }

  // Barrier 0 is the whole group's, and each team has one after it.
  FASTRNN_INLINE Barrier barrier(int index, int members) const {
    return {scan.workspace, group() * (int(scan.plan.slices) + 1) + index,
            scan.plan.algorithm == kGrid ? members : 1};
  }

  FASTRNN_INLINE void arrive() const { barrier(0, scan.plan.slices).arrive(); }
  FASTRNN_INLINE Words* operand(int s) const {
    return operand_at(scan, scan.plan.main, 2 * group() + s % 2);
  }

  // Multiplies the operand of step s, which is the tile's `round`th.
  FASTRNN_INLINE void multiply(int s, int round) {
    const Product& product = scan.plan.main;
    const int first_chunk = afresh(slice) % int(scan.plan.parts) * int(product.chunks);
    const Words* from = operand(s) + first_chunk * operand_rows(scan.plan) * 4;
    barrier(0, scan.plan.slices).wait(round);
    cuda::multiply<T>(scan, product, fragments, from, this->sums(), thread() / 32, kWarps,
                      [&](int first) { return s < this->longest()[first / 16]; });
    sync_block();
  }

  // Backward, a team of slices shares out the sum over the gates' gradients, so that each reads
  // only a part of them. Each then hands its partial sums to the slices that own those units.
  FASTRNN_INLINE void collect(int round, bool wanted, Pack<float, V>& total) {
    const int parts = scan.plan.parts;
    if (parts == 1) {
      if (wanted) this->template gather<1>(0, &total);
      return;
    }
    // (groups, receiving slice, sending part, threads, V)
    float* mail = reinterpret_cast<float*>(scan.workspace + scan.plan.sums) +
                  group() * scan.plan.slices * parts * (kThreads * V) + afresh(thread()) * V;
    const int part = afresh(slice) % parts;
    // A slice past the last unit wants nothing, but still sends.
    for (int to = 0; to < parts && row < scan.plan.tile_rows; ++to) {
      Pack<float, V> partial = {};
      this->template gather<1>(to, &partial);
      store<float>(mail, ((slice - part + to) * parts + part) * (kThreads * V), partial.at);
    }
    barrier(1 + afresh(slice) / parts, parts).meet(round);
#pragma unroll 4
    for (int from = 0; from < (wanted ? parts : 0); ++from) {
      const float* letter = mail + (slice * parts + from) * (kThreads * V);
      if constexpr (V == 4) {
        const Words words = load_past_l1(reinterpret_cast<const Words*>(letter));
#pragma unroll
        for (int v = 0; v < V; ++v) total.at[v] += as_float(words.at[v]);
      } else {
        total.at[0] += load_past_l1(letter);
      }
    }
  }
};

}  // namespace fastrnn::cuda
