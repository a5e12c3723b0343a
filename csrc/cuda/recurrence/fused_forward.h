// The forward time loop for cells with no link, projection or norm: one product a step, with the
// cell as its epilogue and the state in float32 registers.
#pragma once

#include "cuda/recurrence/block_groups.h"

namespace fastrnn::cuda {

template <class T, class Group>
struct FusedForward {
  static constexpr int V = Group::kVector;

  ScanForward job;
  int from, to;  // the steps of this launch; step -1 only publishes the initial state

  // What a step reads from global memory.
  struct Inputs {
    Raw<T, V> x[Cells::gates];
    Raw<uint8_t, V> zone_h, zone_c;
    uint32_t cut;  // before the next step
  };

  FASTRNN_INLINE Inputs read(const Sequence& sequence, int unit, int s) const {
    const Layer& layer = job.layer;
    Inputs inputs = {};
    inputs.cut = sequence.cut(s + 1);
    if (!sequence.runs(s)) return inputs;
    const int row = sequence.row(s);
    const int hidden = layer.hidden, gates = layer.gates;
    const T* x = static_cast<const T*>(job.projected) + sequence.by_row(row) * (gates * hidden);
#pragma unroll
    for (int g = 0; g < Cells::gates; ++g) {
      if (g < gates) inputs.x[g].read(x, g * hidden + unit);
    }
    if (layer.zone_mask) {
      const int64_t at = sequence.zones(row) + unit;
      inputs.zone_h.read(layer.zone_mask, at);
      if (layer.cell_state) inputs.zone_c.read(layer.zone_mask, at + hidden);
    }
    return inputs;
  }

  // Shared memory gets (b_ih and b_hh, gates, units).
  FASTRNN_INLINE void copy_biases(const Group& group) const {
    const Layer& layer = job.layer;
    const Weights& weights = layer.weights[group.direction];
    const int units = job.plan.units, count = layer.gates * units;
    for (int i = thread(); i < count; i += kThreads) {
      const int unit = group.slice * units + i % units;
      if (unit >= layer.hidden) continue;
      const int64_t at = i / units * layer.hidden + unit;
      group.biases()[i] = parameter<T>(layer, weights.b_ih, at);
      group.biases()[count + i] = parameter<T>(layer, weights.b_hh, at);
    }
  }

  template <class Cell>
  FASTRNN_INLINE void advance(const Group& group, const Inputs& inputs, float (&h)[V],
                              float (&c)[V], float (&keeps)[Cells::keeps][V]) const {
    const Layer& layer = job.layer;
    const int units = job.plan.units;
    Pack<float, V> b_ih[Cell::gates], sums[Cell::gates];
#pragma unroll
    for (int g = 0; g < Cell::gates; ++g) {
      const float* bias = group.biases() + g * units + group.column;
      b_ih[g] = *reinterpret_cast<const Pack<float, V>*>(bias);
      sums[g] = *reinterpret_cast<const Pack<float, V>*>(bias + Cell::gates * units);
    }
    group.template gather<Cell::gates>(0, sums);
#pragma unroll
    for (int v = 0; v < V; ++v) {
      float x[Cell::gates], r[Cell::gates], keep[Cell::keeps];
#pragma unroll
      for (int g = 0; g < Cell::gates; ++g) {
        x[g] = inputs.x[g][v] + b_ih[g].at[v], r[g] = sums[g].at[v];
      }
      Cell::gate(x, r, c[v], keep);
      const float u = Cell::inner(keep, h[v]);
      h[v] = zone(old_share(layer, inputs.zone_h[v]), h[v], Cell::output(keep, u, h[v]));
      if (Cell::cell_state) c[v] = zone(old_share(layer, inputs.zone_c[v]), c[v], u);
#pragma unroll
      for (int k = 0; k < Cell::keeps; ++k) keeps[k][v] = keep[k];
    }
  }

  static FASTRNN_INLINE void emit(void* array, int64_t at, const float (&state)[V], float poison) {
    float values[V];
#pragma unroll
    for (int v = 0; v < V; ++v) values[v] = state[v] + poison;
    store<T>(array, at, values);
  }

  FASTRNN_INLINE void run_tile(Group& group) const {
    const Layer& layer = job.layer;
    const int longest = group.measure(), hidden = layer.hidden;
    const Sequence sequence = group.sequence();
    const auto own = [&] { return sequence.state() * hidden + afresh(group.unit); };
    float* parked = reinterpret_cast<float*>(job.workspace + job.plan.state);  // between launches
    float h[V] = {}, c[V] = {};
    if (group.owns()) {
#pragma unroll
      for (int v = 0; v < V; ++v) {
        h[v] = from < 0 ? get<T>(job.h0, own() + v) : parked[2 * own() + v];
        c[v] = from < 0 ? get<T>(job.c0, own() + v) : parked[2 * own() + V + v];
      }
    }

    Inputs inputs = read(sequence, group.unit, from);
    for (int s = from; s < lesser(to, longest); ++s) {
      const int unit = afresh(group.unit);
      Inputs ahead;
      if constexpr (Group::kAlone) ahead = read(sequence, unit, s + 1);
      if (s >= 0) group.multiply(s, s + 1);
      float keeps[Cells::keeps][V] = {}, old[V], next[V];
#pragma unroll
      for (int v = 0; v < V; ++v) old[v] = h[v];
      if (sequence.runs(s)) {
        Cells::with(layer.cell, [&](auto cell) {
          using Cell = decltype(cell);
          if constexpr (Cell::direct_gates == Cell::gates)
            advance<Cell>(group, inputs, h, c, keeps);
        });
      }
      if (sequence.runs(s + 1)) {
#pragma unroll
        for (int v = 0; v < V; ++v) next[v] = inputs.cut ? 0 : h[v];
        if (layer.input_mask) scale<T>(next, layer.input_mask, own());
        publish<T>(job, group.operand(s + 1), group.row, unit, next);
      }
      if (s + 1 < longest) group.arrive();

      // No other block waits for what follows.
      if (sequence.runs(s)) {
        const int row = sequence.row(s);
        const int64_t at = sequence.by_row(row) * hidden + unit;
        emit(job.out, at, h, sequence.poison);
        emit(job.cells, at, c, sequence.poison);
        if (job.saved) {
          T* saved = static_cast<T*>(job.saved) + sequence.by_direction(row) * layer.saved.size;
#pragma unroll
          for (int k = 0; k < Cells::keeps; ++k) {
            if (k < int(layer.keeps)) store<T>(saved, k * hidden + unit, keeps[k]);
          }
          store<T>(saved, int(layer.saved.h) + unit, old);
        }
      }
#pragma unroll
      for (int v = 0; v < V; ++v) {
        if (inputs.cut) h[v] = c[v] = 0;
      }
      if constexpr (!Group::kAlone) ahead = read(sequence, unit, s + 1);
      inputs = ahead;
    }

    if (!group.owns()) return;
    if (to < layer.steps) {
      store<float>(parked, 2 * own(), h);
      store<float>(parked, 2 * own() + V, c);
      return;
    }
    emit(job.h_n, own(), h, sequence.poison);
    emit(job.c_n, own(), c, sequence.poison);
    const float zeros[V] = {};
    for (int s = sequence.length; s < sequence.padded(); ++s) {
      const int64_t at = sequence.by_row(sequence.row(s)) * hidden + group.unit;
      emit(job.out, at, zeros, sequence.poison);
      emit(job.cells, at, zeros, sequence.poison);
    }
  }

  FASTRNN_INLINE void run() const {
    Group group(job);
    copy_biases(group);
    for (; group.tile < int(job.plan.batch_tiles); group.tile += int(job.plan.groups)) {
      run_tile(group);
      if (Group::kAlone) break;
    }
  }
};

}  // namespace fastrnn::cuda
