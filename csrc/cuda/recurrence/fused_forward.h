// The forward time loop for cells with no link, projection or norm: one product a step, with the
// cell as its epilogue and the state in float32 registers.
#pragma once

#include "cuda/recurrence/seat.h"

namespace fastrnn::cuda {

template <class T, class Group, class Form>
struct FusedForward {
  static constexpr int V = Group::kVector;

  ScanForward job;
  int from, to;  // the steps of this launch; step -1 only publishes the initial state

  // What a step reads from global memory.
  struct Inputs {
    Raw<T, V> x[Cells::gates];
    Raw<uint8_t, V> zone_h, zone_c;
    uint32_t cut;  // before the next step
    int row;
  };

  FASTRNN_INLINE Inputs read(const Sequence& sequence, int unit, int s, int start) const {
    const Layer& layer = job.layer;
    Inputs inputs = {};
    if (Form::kOptions) inputs.cut = sequence.cut(s + 1);
    inputs.row = start + sequence.index;
    if (!sequence.runs(s)) return inputs;
    const int hidden = layer.hidden, gates = Form::gates(layer);
    const T* x = static_cast<const T*>(job.projected) + unit;
    x += sequence.by_row(inputs.row) * (gates * hidden);
#pragma unroll
    for (int g = 0; g < Cells::gates; ++g, x += hidden) {
      if (g < gates) inputs.x[g].read(x, 0);
    }
    if (Form::kOptions && layer.zone_mask) {
      const int64_t at = sequence.zones(inputs.row) + unit;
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
    group.template gather<Cell::gates>(sums);
#pragma unroll
    for (int v = 0; v < V; ++v) {
      float x[Cell::gates], r[Cell::gates], keep[Cell::keeps];
#pragma unroll
      for (int g = 0; g < Cell::gates; ++g) {
        x[g] = inputs.x[g][v] + b_ih[g].at[v], r[g] = sums[g].at[v];
      }
      Cell::gate(x, r, c[v], keep);
      const float u = Cell::inner(keep, h[v]);
      const auto share = [&](uint8_t mask) { return Form::kOptions ? old_share(layer, mask) : 0; };
      h[v] = zone(share(inputs.zone_h[v]), h[v], Cell::output(keep, u, h[v]));
      if (Cell::cell_state) c[v] = zone(share(inputs.zone_c[v]), c[v], u);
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
        h[v] = Group::kHeld || from < 0 ? get<T>(job.h0, own() + v) : parked[2 * own() + v];
        c[v] = Group::kHeld || from < 0 ? get<T>(job.c0, own() + v) : parked[2 * own() + V + v];
      }
    }

    Inputs inputs = read(sequence, group.unit, from, sequence.start(from));
    int start = sequence.start(from + 1);
#pragma unroll 1
    for (int s = from; s < lesser(to, longest); ++s) {
      const int unit = afresh(group.unit);
      Inputs ahead;
      const auto read_ahead = [&] {
        ahead = read(sequence, unit, s + 1, start), start = sequence.start(s + 2);
      };
      if (Group::kHeld) read_ahead();
      if (s >= 0) group.multiply(s, s + 1);
      float keeps[Cells::keeps][V] = {}, old[V], next[1][V];
#pragma unroll
      for (int v = 0; v < V; ++v) old[v] = h[v];
      if (sequence.runs(s)) {
        Form::with(layer, [&](auto cell) { advance<decltype(cell)>(group, inputs, h, c, keeps); });
      }
      if (s + 1 < longest) {
        const bool runs = sequence.runs(s + 1);
#pragma unroll
        for (int v = 0; v < V; ++v) next[0][v] = inputs.cut ? 0 : h[v];
        if (Form::kOptions && layer.input_mask && runs) scale<T>(next[0], layer.input_mask, own());
        group.publish(s + 1, s + 2, 1, next, runs);
        group.arrive();
      }

      // No other block waits for what follows.
      if (sequence.runs(s)) {
        const int64_t at = sequence.by_row(inputs.row) * hidden + unit;
        emit(job.out, at, h, sequence.poison);
        if (Form::kOptions) emit(job.cells, at, c, sequence.poison);
        if (job.saved) {
          T* saved = static_cast<T*>(job.saved) + unit;
          saved += sequence.by_direction(inputs.row) * layer.saved.size;
#pragma unroll
          for (int k = 0; k < Cells::keeps; ++k) {
            if (k < Form::keeps(layer)) write<T>(saved, 0, keeps[k]), saved += hidden;
          }
          write<T>(saved, 0, old);
        }
      }
#pragma unroll
      for (int v = 0; v < V; ++v) {
        if (inputs.cut) h[v] = c[v] = 0;
      }
      if (!Group::kHeld) read_ahead();
      inputs = ahead;
    }

    if (!group.owns()) return;
    if (!Group::kHeld && to < layer.steps) {
      store<float>(parked, 2 * own(), h);
      store<float>(parked, 2 * own() + V, c);
      return;
    }
    emit(job.h_n, own(), h, sequence.poison);
    emit(job.c_n, own(), c, sequence.poison);
    const float zeros[V] = {};
#pragma unroll 1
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
      if (Group::kHeld) break;
    }
  }
};

}  // namespace fastrnn::cuda
