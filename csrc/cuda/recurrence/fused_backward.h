// The backward pass of fused_forward.h. A step first takes in what the step after it sends through
// W_hh, then runs the cell's gradient.
#pragma once

#include "cuda/recurrence/bias_sums.h"

namespace fastrnn::cuda {

template <class T, class Group, class Form>
struct FusedBackward {
  static constexpr int V = Group::kVector;
  using Gates = float[Cells::gates][V];

  ScanBackward job;
  int from, to;  // the steps of this launch, run last first; step -1 only takes in

  struct Inputs {
    Raw<T, V> keep[Cells::keeps], h, d_out, d_cell;
    Raw<uint8_t, V> zone_h, zone_c;
    uint32_t cut;  // before the step after this one
    int row;
  };

  // With options there are no registers to carry it in.
  static FASTRNN_INLINE int row_of(const Sequence& sequence, const Inputs& inputs, int s) {
    return Form::kOptions ? sequence.row(s) : inputs.row;
  }

  FASTRNN_INLINE Inputs read(const Sequence& sequence, int unit, int s, int start) const {
    const Layer& layer = job.layer;
    Inputs inputs = {};
    if (Form::kOptions) inputs.cut = sequence.cut(s + 1);
    inputs.row = start + sequence.index;
    if (!sequence.runs(s)) return inputs;
    const int row = row_of(sequence, inputs, s), hidden = layer.hidden;
    const T* saved = static_cast<const T*>(job.saved) + unit;
    saved += sequence.by_direction(row) * layer.saved.size;
#pragma unroll
    for (int k = 0; k < Cells::keeps; ++k) {
      if (k < Form::keeps(layer)) inputs.keep[k].read(saved, 0), saved += hidden;
    }
    inputs.h.read(saved, 0);
    if (job.d_out) inputs.d_out.read(job.d_out, sequence.by_row(row) * hidden + unit);
    if (!Form::kOptions) return inputs;
    if (job.d_cells) inputs.d_cell.read(job.d_cells, sequence.by_row(row) * hidden + unit);
    if (layer.zone_mask) {
      const int64_t at = sequence.zones(row) + unit;
      inputs.zone_h.read(layer.zone_mask, at);
      if (layer.cell_state) inputs.zone_c.read(layer.zone_mask, at + hidden);
    }
    return inputs;
  }

  template <class Cell>
  FASTRNN_INLINE void retreat(const Inputs& inputs, float (&dh)[V], float (&dc)[V], Gates& d_input,
                              Gates& d_recurrent) const {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      float keep[Cell::keeps], dx[Cell::gates], dr[Cell::gates], through = 0;
#pragma unroll
      for (int k = 0; k < Cell::keeps; ++k) keep[k] = inputs.keep[k][v];
      const float h = inputs.h[v], u = Cell::inner(keep, h);
      float grad_h = dh[v] + inputs.d_out[v], grad_c = dc[v], kept_c = -0.f;
      dh[v] = -0.f;  // which, unlike 0, the compiler may leave out of a sum
      if (Form::kOptions) {
        const float old_h = old_share(job.layer, inputs.zone_h[v]);
        const float old_c = old_share(job.layer, inputs.zone_c[v]);
        grad_c += inputs.d_cell[v];
        dh[v] = old_h * grad_h, grad_h *= 1 - old_h;
        kept_c = old_c * grad_c, grad_c *= 1 - old_c;
      }
      float du = Cell::output_grad(keep, u, h, grad_h, dx, dh[v]);
      if (Cell::cell_state) du += grad_c;
      Cell::inner_grad(keep, h, du, dx, dr, dh[v], through);
      if (Cell::cell_state) dc[v] = through + kept_c;
#pragma unroll
      for (int g = 0; g < Cell::gates; ++g) {
        d_input[g][v] = dx[g], d_recurrent[g][v] = Cell::additive ? dx[g] : dr[g];
      }
    }
  }

  FASTRNN_INLINE void emit(const Sequence& sequence, int unit, int row, const Gates& dx,
                           const Gates& dr) const {
    const int hidden = job.layer.hidden, gates = Form::gates(job.layer);
    int64_t at = sequence.by_row(row) * (gates * hidden) + unit;
#pragma unroll
    for (int g = 0; g < Cells::gates; ++g, at += hidden) {
      if (g >= gates) break;
      write<T>(job.d_projected, at, dx[g]);
      if (!Form::additive(job)) write<T>(job.d_recurrent, at, dr[g]);
    }
  }

  FASTRNN_INLINE void run_tile(Group& group) const {
    const Layer& layer = job.layer;
    const int longest = group.measure(), hidden = layer.hidden;
    const Sequence sequence = group.sequence();
    const auto own = [&] { return sequence.state() * hidden + afresh(group.unit); };
    float* parked = reinterpret_cast<float*>(job.workspace + job.plan.state);  // between launches
    float dh[V] = {}, dc[V] = {};
    const bool whole = Group::kHeld || to == layer.steps;
    if (group.owns()) {
#pragma unroll
      for (int v = 0; v < V; ++v) {
        dh[v] = whole ? get<T>(job.d_h_n, own() + v) : parked[2 * own() + v];
        dc[v] = whole ? get<T>(job.d_c_n, own() + v) : parked[2 * own() + V + v];
      }
    }

    const int last = lesser(to, longest) - 1;
    Inputs inputs = read(sequence, group.unit, last, sequence.start(last));
    int start = sequence.start(last - 1);
#pragma unroll 1
    for (int s = last; s >= from; --s) {
      const int unit = afresh(group.unit);
      Inputs ahead;
      const auto read_ahead = [&] {
        ahead = read(sequence, unit, s - 1, start), start = sequence.start(s - 2);
      };
      if (Group::kHeld) read_ahead();
      if (s + 1 < longest) {
        Pack<float, V> sent = {};
        const bool ran = sequence.runs(s + 1);
        group.multiply(s + 1, longest - 1 - s);
        group.collect(longest - 1 - s, ran, sent);
        if (Form::kOptions && layer.input_mask && ran) scale<T>(sent.at, layer.input_mask, own());
#pragma unroll
        for (int v = 0; v < V; ++v) {
          dh[v] += sent.at[v];
          if (inputs.cut) dh[v] = dc[v] = 0;
        }
      }
      if (s < 0) break;
      Gates dx = {}, dr = {};
      const bool runs = sequence.runs(s);
      if (runs) {
        Form::with(layer, [&](auto cell) { retreat<decltype(cell)>(inputs, dh, dc, dx, dr); });
      }
      group.publish(s, longest - s, Form::gates(layer), dr, runs);
      group.arrive();
      if (runs) emit(sequence, unit, row_of(sequence, inputs, s), dx, dr);
      if (!Group::kHeld) read_ahead();
      inputs = ahead;
    }

    if (!Group::kHeld && from >= 0) {
      if (!group.owns()) return;
      store<float>(parked, 2 * own(), dh);
      store<float>(parked, 2 * own() + V, dc);
      return;
    }
    Seat<V> seat(job);  // found again, so that no register holds it through the time loop
    if (!Group::kHeld) seat.tile = group.tile;
    finish(seat, dh, dc);
  }

  FASTRNN_INLINE void finish(const Seat<V>& seat, const float (&dh)[V],
                             const float (&dc)[V]) const {
    const Sequence sequence = seat.sequence();
    if (seat.owns()) {
      const int64_t own = sequence.state() * job.layer.hidden + seat.unit;
      store<T>(job.d_h0, own, dh);
      store<T>(job.d_c0, own, dc);
      const Gates zeros = {};
#pragma unroll 1
      for (int s = sequence.length; s < sequence.padded(); ++s) {
        emit(sequence, seat.unit, sequence.row(s), zeros, zeros);
      }
    }
    sum_biases<T>(job, seat, sequence);
  }

  FASTRNN_INLINE void run() const {
    Group group(job);
    for (; group.tile < int(job.plan.batch_tiles); group.tile += int(job.plan.groups)) {
      run_tile(group);
      if (Group::kHeld) break;
    }
  }
};

}  // namespace fastrnn::cuda
