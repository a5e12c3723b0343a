// A single step without options, in one launch, on the weights where they lie. A warp has one unit
// of a few sequences, and its lanes share out both products.

#include "cuda/columns.h"
#include "cuda/recurrence/sequence.h"

namespace fastrnn::cuda {
namespace {

constexpr int kRows = 4;

// W is the matrices' format: T, or float32 under autocast.
template <class T, class W, int V>
struct Direct {
  DirectStep job;

  // Leaves lane r with the results for the warp's sequence r.
  FASTRNN_INLINE void product(const void* matrix, const void* input, int64_t first, int rows,
                              int depth, int unit, float (&results)[Cells::gates]) const {
    const int lane = thread() % 32, gates = job.layer.gates;
    float sum[Cells::gates][kRows] = {};
#pragma unroll 2
    for (int k = lane * V; k < (input ? depth : 0); k += 32 * V) {
      Raw<W, V> w[Cells::gates] = {};
      Raw<T, V> x[kRows] = {};
#pragma unroll
      for (int g = 0; g < Cells::gates; ++g) {
        if (g < gates) w[g].read(matrix, (g * job.layer.hidden + unit) * depth + k);
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r < rows) x[r].read(input, (first + r) * depth + k);
      }
#pragma unroll
      for (int i = 0; i < Cells::gates * kRows * V; ++i) {
        const int g = i % Cells::gates, r = i / Cells::gates % kRows, v = i / Cells::gates / kRows;
        sum[g][r] += w[g][v] * x[r][v];
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r >= rows) break;
#pragma unroll
      for (int g = 0; g < Cells::gates; ++g) {
        const float total = across_warp(sum[g][r]);
        if (lane == r) results[g] = total;
      }
    }
  }

  FASTRNN_INLINE void run() const {
    const Layer& layer = job.layer;
    const int hidden = layer.hidden, strips = (hidden + kWarps - 1) / kWarps, lane = thread() % 32;
    const int unit = block() % strips * kWarps + thread() / 32, group = block() / strips;
    const int direction = group % int(layer.directions), first = group / layer.directions * kRows;
    const int rows = lesser<int>(kRows, layer.batch - first);
    if (unit >= hidden) return;
    const Weights& weights = layer.weights[direction];
    const int64_t state = direction * layer.batch + first, own = (state + lane) * hidden + unit;
    float x[Cells::gates] = {}, r[Cells::gates] = {};
    product(weights.w_ih, job.x, first, rows, layer.input, unit, x);
    product(weights.w_hh, job.h0, state, rows, hidden, unit, r);
    if (lane >= rows) return;
    Cells::with(layer.cell, [&](auto cell) {
      using Cell = decltype(cell);
      if constexpr (Cell::direct_gates == Cell::gates) {
#pragma unroll
        for (int g = 0; g < Cell::gates; ++g) {
          x[g] += parameter<T>(layer, weights.b_ih, g * hidden + unit);
          r[g] += parameter<T>(layer, weights.b_hh, g * hidden + unit);
        }
        float keep[Cell::keeps];
        const float old = get<T>(job.h0, own);
        Cell::gate(x, r, get<T>(job.c0, own), keep);
        const float u = Cell::inner(keep, old), h = Cell::output(keep, u, old);
        put<T>(job.out, ((first + lane) * layer.directions + direction) * hidden + unit, h);
        put<T>(job.h_n, own, h), put<T>(job.c_n, own, u);
        const int64_t saved = (state + lane) * layer.saved.size + unit;
#pragma unroll
        for (int k = 0; k < Cell::keeps; ++k) put<T>(job.saved, saved + k * hidden, keep[k]);
        put<T>(job.saved, saved + layer.saved.h, old);
      }
    });
  }
};

}  // namespace

void run(const DirectStep& job) {
  const Layer& layer = job.layer;
  const Launch shape = {count_of(layer.hidden, kWarps) * layer.directions *
                        count_of(layer.batch, kRows)};
  with_vector(layer.dtype, layer.input | layer.hidden, {}, [&](auto format, auto v) {
    using T = decltype(format);
    layer.wide_matrices ? launch(job.queue, shape, Direct<T, float, v.value>{job})
                        : launch(job.queue, shape, Direct<T, T, v.value>{job});
  });
}

}  // namespace fastrnn::cuda
