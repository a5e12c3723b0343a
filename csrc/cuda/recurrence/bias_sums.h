// The biases' gradients, as the end of a backward scan. Each thread adds up what it has written,
// each block its rows, and the last block of a slice its tiles: all in a fixed order.
#pragma once

#include "cuda/recurrence/seat.h"

namespace fastrnn::cuda {

template <class T, int V>
FASTRNN_INLINE void sum_biases(const ScanBackward& job, const Seat<V>& seat,
                               const Sequence& sequence) {
  const Layer& layer = job.layer;
  void* const* targets = job.d_biases[seat.direction];
  if (!targets[0] && !targets[1]) return;
  const int hidden = afresh(layer.hidden), gates = layer.gates, size = gates * hidden;
  const int units = afresh(job.plan.units), start = seat.slice * units;
  const int width = lesser(units, hidden - start), sides = 1 + (job.d_recurrent != job.d_projected);
  // (tiles, directions, sides, size)
  const auto partial = [&](int tile, int side) {
    return reinterpret_cast<float*>(job.workspace + job.plan.bias_sums) +
           Row{uint32_t((tile * int(layer.directions) + seat.direction) * sides + side)} * size;
  };
#pragma unroll 1
  for (int side = 0; side < sides; ++side) {
    const T* grads = static_cast<const T*>(side ? job.d_recurrent : job.d_projected) + seat.unit;
    float total[Cells::gates][V] = {};
#pragma unroll 4
    for (int s = 0; s < sequence.length; ++s) {
      const T* row = grads + sequence.by_row(sequence.row(s)) * size;
#pragma unroll
      for (int g = 0; g < Cells::gates; ++g) {
        Raw<T, V> part = {};
        if (g < gates) part.read(row, g * hidden);
#pragma unroll
        for (int v = 0; v < V; ++v) total[g][v] += part[v];
      }
    }
#pragma unroll
    for (int g = 0; g < Cells::gates; ++g) {
      if (g >= gates) break;
      sync_block();
      const bool seated = seat.row < job.plan.tile_rows;
      if (seated) write<float>(seat.sums(), seat.row * units + seat.column, total[g]);
      sync_block();
#pragma unroll 1
      for (int i = thread(); i < width; i += kThreads) {
        float sum = 0;
#pragma unroll 1
        for (int row = 0; row < int(job.plan.tile_rows); ++row) sum += seat.sums()[row * units + i];
        partial(seat.tile, side)[g * hidden + start + i] = sum;
      }
    }
  }
  sync_block();
  if (thread() == 0) {
    auto* arrivals = reinterpret_cast<uint32_t*>(job.workspace + job.plan.arrivals);
    const uint32_t before = count_in(arrivals + seat.direction * job.plan.slices + seat.slice);
    seat.longest()[0] = before + 1 == job.plan.batch_tiles;
  }
  sync_block();
  if (!seat.longest()[0]) return;
#pragma unroll 1
  for (int i = thread(); i < 2 * gates * units; i += kThreads) {
    const int side = i / (gates * units), at = i / units % gates * hidden + start + i % units;
    if (i % units >= width) continue;
    float sum = 0;
#pragma unroll 8
    for (int tile = 0; tile < int(job.plan.batch_tiles); ++tile) {
      sum += load_past_l1(partial(tile, lesser(side, sides - 1)) + at);
    }
    layer.wide_vectors ? put<float>(targets[side], at, sum) : put<T>(targets[side], at, sum);
  }
}

}  // namespace fastrnn::cuda
