// sums = weights x operand, on tensor cores. The weights are the 16-row side of each instruction
// and the sequences the 8-row side, so that a small batch wastes little.
//
// The shared dimension comes in chunks of 16 words. Lane (g, t) takes words 4t to 4t + 3 of
// sequence g in one load, and spends two of them on each of the chunk's two instructions. That
// permutes the dimension, and the weights are packed in the same order.
//
//   fragments  Words (chunks, tiles, 2, 32 lanes), and room for one more tile to be read
//   operand    Words (chunks, rows, 4), or (chunks, 4, rows): whichever lets its writers fill whole
//              sectors of L2
//   sums       float (folds, batch tile, sums_stride); the reader adds the folds
#pragma once

#include "cuda/jobs.h"
#include "cuda/values.h"

namespace fastrnn::cuda {

template <class T>
constexpr int kChunk = 64 / sizeof(T);
constexpr int kChunkFragments = 2 * 32;

enum class Order { kByRow, kByQuarter };

FASTRNN_INLINE int operand_rows(const Plan& plan) { return (int(plan.tile_rows) + 15) & ~15; }

// The extra 4 spread a warp's stores over all banks.
FASTRNN_INLINE int sums_stride(const Product& product) { return int(product.tiles) * 16 + 4; }

template <class T, Order kOrder>
FASTRNN_INLINE int operand_index(int rows, int row, unsigned k) {
  constexpr int kRun = kOrder == Order::kByRow ? kChunk<T> : kChunk<T> / 4;
  return (k / kRun * rows + row) * kRun + k % kRun;
}

// The `index`th operand of a product in the workspace.
FASTRNN_INLINE Words* operand_at(const Scan& scan, const Product& product, int64_t index) {
  return reinterpret_cast<Words*>(scan.workspace + product.operand) +
         index * product.operand_chunks * operand_rows(scan.plan) * 4;
}

FASTRNN_INLINE Words* fragments_at(const Scan& scan, const Product& product, int64_t slice) {
  return reinterpret_cast<Words*>(scan.workspace + product.fragments) +
         slice * product.tiles * product.chunks * kChunkFragments;
}

// Exact float32 splits each factor into two TF32 values and takes the three products that matter.
// They are added to the sum outside the tensor core, whose own additions truncate.
template <class T, bool Exact>
FASTRNN_INLINE void accumulate(float (&sum)[4], Words a, uint32_t b0, uint32_t b1) {
  if constexpr (Exact) {
    const auto high = [](uint32_t x) { return x & 0xffffe000u; };
    const auto low = [&](uint32_t x) { return as_bits(as_float(x) - as_float(high(x))) + 0x1000; };
    const Words a_high = {{high(a.at[0]), high(a.at[1]), high(a.at[2]), high(a.at[3])}};
    const Words a_low = {{low(a.at[0]), low(a.at[1]), low(a.at[2]), low(a.at[3])}};
    float part[4] = {};
    mma(T{}, part, a_low, high(b0), high(b1));
    mma(T{}, part, a_high, low(b0), low(b1));
    mma(T{}, part, a_high, high(b0), high(b1));
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] += part[i];
  } else {
    mma(T{}, sum, a, b0, b1);
  }
}

// Writes V values of an operand.
template <class T, int V>
FASTRNN_INLINE void publish(const Scan& scan, void* operand, int index, const float (&values)[V]) {
  const bool rounds = std::is_same_v<T, float> && !scan.layer.exact;
  float rounded[V];
#pragma unroll
  for (int v = 0; v < V; ++v) rounded[v] = rounds ? as_float(round_tf32(values[v])) : values[v];
  write<T>(operand, index, rounded);
}

// A warp's piece of a product: some tiles, over some chunks, for 16 sequences.
struct Piece {
  int tile, tiles, chunk, chunks, fold, row;

  // With an index past the last piece, `row` is past the batch tile.
  FASTRNN_INLINE Piece(const Product& product, unsigned index) {
    const unsigned rest = product.groups.into(index), band = product.folds.into(rest);
    tile = (index - rest * int(product.groups.value)) * int(product.tile_share);
    fold = rest - band * int(product.folds.value);
    row = band * 16;
    chunk = fold * int(product.chunk_share);
    tiles = lesser<int>(product.tile_share, int(product.tiles) - tile);
    chunks = lesser<int>(product.chunk_share, int(product.chunks) - chunk);
  }

  // Where the lane's results start among the sums, and how many sequences there are from its first.
  struct Place {
    int offset, rows;

    // Stores the result for the piece's tile m and its sequences from 8n.
    FASTRNN_INLINE void store(float* sums, int stride, int m, int n, const float (&sum)[4]) const {
      float* to = sums + offset + 8 * n * stride + m * 16;
      if (rows > 8 * n) to[0] = sum[0], to[8] = sum[2];
      if (rows > 8 * n + 1) to[stride] = sum[1], to[stride + 8] = sum[3];
    }
  };

  FASTRNN_INLINE Place place(const Product& product, int rows) const {
    const unsigned lane = afresh(thread()) & 31;
    const int first = row + lane % 4 * 2;
    return {(fold * rows + first) * sums_stride(product) + tile * 16 + int(lane / 4), rows - first};
  }
};

// A lane's way through its piece of an operand, which goes from L2 straight to registers.
template <Order kOrder>
struct OperandStream {
  const Words* next;
  int chunks;  // still to be fetched; none if the piece is padding, or does not exist
  int rows;    // from the lane's first

  FASTRNN_INLINE OperandStream(const Plan& plan, const Piece& piece, const Words* operand,
                               bool live) {
    const unsigned lane = afresh(thread()) & 31;
    const int all = operand_rows(plan), row = piece.row + lane / 4, quarter = lane % 4;
    const int first = kOrder == Order::kByRow ? row * 4 + quarter : quarter * all + row;
    next = afresh(operand + (piece.chunk * all * 4 + first));
    chunks = afresh(live ? piece.chunks : 0), rows = afresh(int(plan.tile_rows) - row);
  }

  FASTRNN_INLINE void fetch(const Plan& plan, Words (&to)[2]) {
    if (chunks > 0 && rows > 0) to[0] = load_past_l1(next);
    if (chunks > 0 && rows > 8) to[1] = load_past_l1(next + (kOrder == Order::kByRow ? 32 : 8));
    next += operand_rows(plan) * 4, --chunks;
  }
};

// One chunk of one tile, for both halves of 16 sequences.
template <class T, bool Exact, int N>
FASTRNN_INLINE void accumulate_tiles(float (*sum)[2][4], const Words (*a)[2], const Words (&b)[2]) {
#pragma unroll
  for (int j = 0; j < 4 * N; ++j) {
    const int half = j / 2 / N, m = j / 2 % N, n = j % 2;
    accumulate<T, Exact>(sum[m][n], a[m][half], b[n].at[2 * half], b[n].at[2 * half + 1]);
  }
}

// A wait for a load lasts until all that share its scoreboard are back. So each round takes over
// the last one's loads, and only then issues the next, which have all of its products to arrive in.
// Weights come from shared memory if they are `Resident`, and else with the operand.
template <class T, bool Exact, bool Resident, Order kOrder>
FASTRNN_INLINE void multiply_piece(const Plan& plan, const Product& product, int index,
                                   const Words* fragments, OperandStream<kOrder> stream,
                                   const Words (&first)[2], float* sums) {
  // As many as registers allow: tiles in a piece, tiles loaded at once, and chunks in a round.
  constexpr int kTiles = (Exact ? 2 : 3) * (Resident ? 2 : 1);
  constexpr int kTogether = Resident ? 4 / sizeof(T) : kTiles,
                kRound = Resident && sizeof(T) == 2 ? 2 : 1;
  const Piece piece(product, index);
  const int stride = int(product.tiles) * kChunkFragments;
  fragments += piece.chunk * stride + piece.tile * kChunkFragments + (afresh(thread()) & 31);
  float sum[kTiles][2][4] = {};
  Words next[kRound][2] = {{first[0], first[1]}}, weights[kTogether][2] = {};
  const auto fetch_weights = [&](int from, int to) {
#pragma unroll
    for (int j = 0; j < 2 * kTogether; ++j) {
      if (Resident || j / 2 < to) weights[j / 2][j % 2] = fragments[(2 * from + j) * 32];
    }
  };
  if (kRound == 2) stream.fetch(plan, next[kRound - 1]);
  if (!Resident) fetch_weights(0, piece.tiles);
#pragma unroll 1
  for (int left = piece.chunks; left > 0; left -= kRound) {
    Words b[kRound][2];
#pragma unroll
    for (int i = 0; i < kRound; ++i) b[i][0] = next[i][0], b[i][1] = next[i][1];
    if constexpr (Resident) {
#pragma unroll
      for (int i = 0; i < kRound; ++i) stream.fetch(plan, next[i]);
#pragma unroll
      for (int i = 0; i < kRound; ++i, fragments += stride) {
#pragma unroll
        for (int m = 0; m < kTiles; m += kTogether) {
          if ((i && i >= left) || (m && m >= piece.tiles)) break;
          fetch_weights(m, 0);
          accumulate_tiles<T, Exact, kTogether>(sum + m, weights, b[i]);
        }
      }
    } else {
      Words a[kTiles][2];
#pragma unroll
      for (int m = 0; m < kTiles; ++m) a[m][0] = weights[m][0], a[m][1] = weights[m][1];
      fragments += stride;
      stream.fetch(plan, next[0]);
      fetch_weights(0, left > 1 ? piece.tiles : 0);
      accumulate_tiles<T, Exact, kTiles>(sum, a, b[0]);
    }
  }
  const Piece done(product, afresh(index));
  const Piece::Place place = done.place(product, plan.tile_rows);
#pragma unroll
  for (int m = 0; m < kTiles; ++m) {
    if (m >= done.tiles) break;
    place.store(sums, sums_stride(product), m, 0, sum[m][0]);
    place.store(sums, sums_stride(product), m, 1, sum[m][1]);
  }
}

// Runs every `stride`th piece from `first`, except where live(row) says that 16 rows are padding.
// The whole block calls wait(), once, when nothing is left to do before the first load.
template <class T, Order kOrder, class Fragments, class Live, class Wait>
FASTRNN_INLINE void multiply(const Scan& scan, const Product& product, Fragments fragments,
                             const Words* operand, float* sums, int first, int stride, Live live,
                             Wait wait) {
  constexpr bool kWide = std::is_same_v<T, float>, kMayReside = kOrder == Order::kByQuarter;
  const Plan& plan = scan.plan;
  const auto open = [&](int index) {
    const Piece piece(product, index);
    const bool wanted = index < int(product.pieces) && live(piece.row);
    return OperandStream<kOrder>(plan, piece, operand, wanted);
  };
  int index = afresh(first);
  OperandStream<kOrder> stream = open(index);
  wait();
#pragma unroll 1
  for (;; stream = open(index)) {
    Words head[2] = {};
    stream.fetch(plan, head);
    const auto run = [&](auto exact) {
      if (kMayReside && plan.resident) {
        const auto* own = reinterpret_cast<const Words*>(shared_memory() + plan.shared_weights);
        multiply_piece<T, exact, kMayReside>(plan, product, afresh(index), own, stream, head, sums);
      } else {
        multiply_piece<T, exact, false>(plan, product, afresh(index), fragments(), stream, head,
                                        sums);
      }
    };
    if (stream.chunks >= 0) {
      kWide&& scan.layer.exact ? run(std::bool_constant<kWide>{}) : run(std::false_type{});
    }
    if ((index += stride) >= int(product.pieces)) return;
  }
}

}  // namespace fastrnn::cuda
