// A group is the blocks that run one batch tile in one direction, for the fused time loops. It
// keeps the weights, passes the operand around and multiplies. This is what held_group.h and
// streamed_group.h share, and they add the same methods:
//
//   publish(s, round, n, values, runs)  every thread offers its units in n gates of the operand of
//                                       step s, which is the tile's `round`th, counted from 1
//   arrive()                            all of it has been published
//   multiply(s, round)                  waits for that operand, and fills the sums
//   gather(to)                          forward: adds the thread's results
//   collect(round, wanted, to)          backward: the same
#pragma once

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
    const int index = afresh(block()), first = afresh(thread()) * V;
    const int slices = afresh(scan.plan.slices), directions = afresh(scan.layer.directions);
    const int units = afresh(scan.plan.units);
    slice = index % slices, direction = index / slices % directions;
    tile = index / slices / directions;
    // The threads of a sector of the operand, which is a run of two rows, are neighbours.
    const int run = afresh(scan.plan.run), rows = run == units ? 1 : 2, piece = first / run;
    row = piece / rows / (units / run) * rows + piece % rows;
    column = piece / rows % (units / run) * run + first % run;
    unit = slice * units + column;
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
    if (thread() % 16 == 0) longest()[afresh(thread()) / 16] = length;
    sync_block();
    for (int band = 0; band < bands; ++band) length = greater(length, longest()[band]);
    return length;
  }

  FASTRNN_INLINE const float* own_sums() const {
    return sums() + (afresh(row) * sums_stride(scan.plan.main) + column);
  }

  // Adds the thread's results in N spans of the product: gates, or slices of its team.
  template <int N>
  FASTRNN_INLINE void add_folds(const float* from, Pack<float, V>* totals) const {
    const int stride = sums_stride(scan.plan.main) * int(scan.plan.tile_rows);
    const int units = scan.plan.units;
    int folds = scan.plan.main.folds.value;
#pragma unroll 1
    do {
#pragma unroll
      for (int span = 0; span < N; ++span) {
        const auto part = *reinterpret_cast<const Pack<float, V>*>(from + span * units);
#pragma unroll
        for (int v = 0; v < V; ++v) totals[span].at[v] += part.at[v];
      }
    } while (from += stride, --folds);
  }
};

}  // namespace fastrnn::cuda
