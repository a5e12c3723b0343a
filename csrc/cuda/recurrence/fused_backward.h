// The backward pass of fused_forward.h. A step first takes in what the step after it sends through
// W_hh, then runs the cell's gradient.
#pragma once

#include "cuda/recurrence/block_groups.h"

namespace fastrnn::cuda {

template <class T, class Group>
struct FusedBackward {
  static constexpr int V = Group::kVector;
  using Gates = float[Cells::gates][V];

  ScanBackward job;
  int from, to;  // the steps of this launch, run last first; step -1 only takes in

  struct Inputs {
    Raw<T, V> keep[Cells::keeps], h, d_out, d_cell;
    Raw<uint8_t, V> zone_h, zone_c;
    uint32_t cut;  // before the step after this one
  };

  FASTRNN_INLINE Inputs read(const Sequence& sequence, int unit, int s) const {
    const Layer& layer = job.layer;
    Inputs inputs = {};
    inputs.cut = sequence.cut(s + 1);
    if (!sequence.runs(s)) return inputs;
    const int row = sequence.row(s);
    const int hidden = layer.hidden;
    const T* saved =
        static_cast<const T*>(job.saved) + sequence.by_direction(row) * layer.saved.size + unit;
#pragma unroll
    for (int k = 0; k < Cells::keeps; ++k) {
      if (k < int(layer.keeps)) {
        inputs.keep[k].read(saved, k * hidden);
      }
    }
    inputs.h.read(saved, layer.saved.h);
    if (job.d_out) inputs.d_out.read(job.d_out, sequence.by_row(row) * hidden + unit);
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
      const float old_h = old_share(job.layer, inputs.zone_h[v]);
      const float old_c = old_share(job.layer, inputs.zone_c[v]);
      const float grad_h = dh[v] + inputs.d_out[v];
      const float grad_c = dc[v] + inputs.d_cell[v];
      dh[v] = old_h * grad_h;
      float du = Cell::output_grad(keep, u, h, (1 - old_h) * grad_h, dx, dh[v]);
      if (Cell::cell_state) du += (1 - old_c) * grad_c;
      Cell::inner_grad(keep, h, du, dx, dr, dh[v], through);
      if (Cell::cell_state) dc[v] = through + old_c * grad_c;
#pragma unroll
      for (int g = 0; g < Cell::gates; ++g) {
        d_input[g][v] = dx[g], d_recurrent[g][v] = Cell::additive ? dx[g] : dr[g];
      }
    }
  }

  FASTRNN_INLINE void write(const Sequence& sequence, int unit, int s, const Gates& dx,
                            const Gates& dr) const {
    const int hidden = job.layer.hidden, gates = job.layer.gates;
    const int64_t at = sequence.by_row(sequence.row(s)) * (gates * hidden) + unit;
#pragma unroll
    for (int g = 0; g < Cells::gates; ++g) {
      if (g >= gates) break;
      store<T>(job.d_projected, at + g * hidden, dx[g]);
      if (job.d_recurrent != job.d_projected) store<T>(job.d_recurrent, at + g * hidden, dr[g]);
    }
  }

  FASTRNN_INLINE void run_tile(Group& group) const {
    const Layer& layer = job.layer;
    const int longest = group.measure(), hidden = layer.hidden;
    const Sequence sequence = group.sequence();
    const auto own = [&] { return sequence.state() * hidden + afresh(group.unit); };
    float* parked = reinterpret_cast<float*>(job.workspace + job.plan.state);  // between launches
    float dh[V] = {}, dc[V] = {};
    if (group.owns()) {
#pragma unroll
      for (int v = 0; v < V; ++v) {
        dh[v] = to == layer.steps ? get<T>(job.d_h_n, own() + v) : parked[2 * own() + v];
        dc[v] = to == layer.steps ? get<T>(job.d_c_n, own() + v) : parked[2 * own() + V + v];
      }
    }

    Inputs inputs = read(sequence, group.unit, lesser(to, longest) - 1);
    for (int s = lesser(to, longest) - 1; s >= from; --s) {
      const int unit = afresh(group.unit);
      Inputs ahead;
      if constexpr (Group::kAlone) ahead = read(sequence, unit, s - 1);
      if (s + 1 < longest) {
        Pack<float, V> sent = {};
        group.multiply(s + 1, longest - 1 - s);
        group.collect(longest - 1 - s, sequence.runs(s + 1), sent);
        if (layer.input_mask && sequence.runs(s + 1)) scale<T>(sent.at, layer.input_mask, own());
#pragma unroll
        for (int v = 0; v < V; ++v) {
          dh[v] += sent.at[v];
          if (inputs.cut) dh[v] = dc[v] = 0;
        }
      }
      if (s < 0) break;
      Gates dx = {}, dr = {};
      if (sequence.runs(s)) {
        Cells::with(layer.cell, [&](auto cell) {
          using Cell = decltype(cell);
          if constexpr (Cell::direct_gates == Cell::gates) retreat<Cell>(inputs, dh, dc, dx, dr);
        });
#pragma unroll
        for (int g = 0; g < Cells::gates; ++g) {
          if (g >= int(layer.gates)) break;
          publish<T>(job, group.operand(s), afresh(group.row), g * hidden + unit, dr[g]);
        }
      }
      group.arrive();
      if (sequence.runs(s)) write(sequence, unit, s, dx, dr);
      if constexpr (!Group::kAlone) ahead = read(sequence, unit, s - 1);
      inputs = ahead;
    }

    if (!group.owns()) return;
    if (from >= 0) {
      store<float>(parked, 2 * own(), dh);
      store<float>(parked, 2 * own() + V, dc);
      return;
    }
    store<T>(job.d_h0, own(), dh);
    store<T>(job.d_c0, own(), dc);
    const Gates zeros = {};
    for (int s = sequence.length; s < sequence.padded(); ++s) {
      write(sequence, group.unit, s, zeros, zeros);
    }
  }

  FASTRNN_INLINE void run() const {
    Group group(job);
    for (; group.tile < int(job.plan.batch_tiles); group.tile += int(job.plan.groups)) {
      run_tile(group);
      if (Group::kAlone) break;
    }
  }
};

}  // namespace fastrnn::cuda
