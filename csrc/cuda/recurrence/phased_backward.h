// The scratch of a sequence holds gradients here: h and c those of the state, u that of the link,
// x and r those of the pre-activations.
#pragma once

#include "cuda/recurrence/phases.h"

namespace fastrnn::cuda {

template <class T>
struct PhasedBackward {
  ScanBackward job;

  FASTRNN_INLINE bool linked() const { return job.layer.direct_gates < job.layer.gates; }
  FASTRNN_INLINE bool projected() const { return job.layer.weights[0].w_hr; }
  FASTRNN_INLINE const T* saved_row(const Visitor& at, int row) const {
    return static_cast<const T*>(job.saved) + at.by_direction(row) * job.layer.saved.size;
  }

  // Turns gates [first, last) of `grads` from the gradient of a layer norm's result into that of
  // its input, and adds to the sequence's sums for the bias and the gain, at those offsets.
  FASTRNN_INLINE void norm_grad(const Visitor& at, float* grads, int first, int last,
                                const void* gain, const T* hat, const T* scales, int bias_sums,
                                int gain_sums) const {
    if (!gain) return;
    const Layer& layer = job.layer;
    const int hidden = layer.hidden;
    float* sums = job.d_vectors + at.state() * (4 * layer.gates + 2) * hidden;
    each_group(layer, first, last, [&](int group, int begin, int end) {
      float mean = 0, along = 0;
      each_gate(begin, end, hidden, [&](int i) {
        const float grad = grads[i], normal = widen(hat[i]);
        const float scaled = grad * parameter<T>(layer, gain, i);
        sums[bias_sums + i] += grad, sums[gain_sums + i] += grad * normal;
        grads[i] = scaled, mean += scaled, along += scaled * normal;
      });
      const float share = reciprocal(float((end - begin) * hidden)), scale = widen(scales[group]);
      mean = across_block(mean) * share, along = across_block(along) * share;
      each_gate(begin, end, hidden,
                [&](int i) { grads[i] = scale * (grads[i] - mean - widen(hat[i]) * along); });
    });
  }

  // Takes gates [first, last) of r back through their norm, and offers them to a product.
  FASTRNN_INLINE void recurrent_grad(const Phases<T>& phases, const Product& product,
                                     const Visitor& at, int row, int first, int last) const {
    const Layer& layer = job.layer;
    const int hidden = layer.hidden, size = layer.gates * hidden;
    const T* saved = saved_row(at, row);
    norm_grad(at, at.r(), first, last, at.weights().gain_hh, saved + layer.saved.r_hat,
              saved + layer.saved.scales + norm_groups(layer), size, 3 * size);
    each_gate(first, last, hidden, [&](int i) {
      put<T>(job.d_recurrent, at.by_row(row) * size + i, at.r()[i]);
      phases.send(product, at.slot, i - first * hidden, at.r()[i]);
    });
  }

  // Calls visit(cell, keep, h) with what the forward pass saved of unit i.
  template <class Visit>
  FASTRNN_INLINE void with_unit(const T* saved, int i, Visit visit) const {
    const float h = projected() ? 0 : widen(saved[job.layer.saved.h + i]);
    Cells::with(job.layer.cell, [&](auto cell) {
      float keep[decltype(cell)::keeps];
#pragma unroll
      for (int k = 0; k < decltype(cell)::keeps; ++k) {
        keep[k] = widen(saved[k * int(job.layer.hidden) + i]);
      }
      visit(cell, keep, h);
    });
  }

  // Back through zoneout, to the gradient of the new h.
  FASTRNN_INLINE void finish_grad(const Phases<T>& phases, const Visitor& at, int row) const {
    const int64_t start = at.by_row(row) * job.layer.width;
    each_unit(job.layer.width, [&](int i) {
      const float grad = at.h[i] + get<T>(job.d_out, start + i), old = at.share(row, i);
      at.h[i] = old * grad;
      if (projected()) {
        put<T>(job.d_new_h, start + i, (1 - old) * grad);
        phases.send(job.plan.second, at.slot, i, (1 - old) * grad);
      } else {
        at.u()[i] = (1 - old) * grad;
      }
    });
  }

  // Back through the cell's output, and through the link as far as a product.
  FASTRNN_INLINE void close_grad(const Phases<T>& phases, const Visitor& at, int row) const {
    const Layer& layer = job.layer;
    const int hidden = layer.hidden, size = layer.gates * hidden;
    const T* saved = saved_row(at, row);
    const void* gain = at.weights().gain_c;
    each_unit(hidden, [&](int i) {
      const float grad = projected() ? phases.result(job.plan.second, at.slot, i) : at.u()[i];
      float du = 0, dh = 0, multiplied = 0;
      with_unit(saved, i, [&](auto cell, const float* keep, float h) {
        using Cell = decltype(cell);
        const float inner = Cell::inner(keep, h);
        const float u = linked() || gain ? widen(saved[layer.saved.u + i]) : inner;
        float dx[Cell::gates] = {};
        du = Cell::output_grad(keep, u, h, grad, dx, dh);
        multiplied = linked() ? inner * at.mask<T>(i) : Cell::output(keep, u, h);
#pragma unroll
        for (int g = 0; g < Cell::gates; ++g) at.x()[g * hidden + i] = dx[g];
      });
      put<T>(job.link, at.by_row(row) * hidden + i, multiplied);
      if (!projected()) at.h[i] += dh;
      (linked() ? at.r() + layer.direct_gates * hidden : at.u())[i] = du;
    });
    norm_grad(at, at.u(), 0, 1, gain, saved + layer.saved.u_hat,
              saved + layer.saved.scales + 2 * norm_groups(layer), 4 * size + hidden, 4 * size);
    if (linked()) recurrent_grad(phases, job.plan.second, at, row, layer.direct_gates, layer.gates);
  }

  // Back to the pre-activations.
  FASTRNN_INLINE void open_grad(const Phases<T>& phases, const Visitor& at, int row) const {
    const Layer& layer = job.layer;
    const int hidden = layer.hidden, size = layer.gates * hidden;
    const T* saved = saved_row(at, row);
    each_unit(hidden, [&](int i) {
      float du = linked() ? phases.result(job.plan.second, at.slot, i) * at.mask<T>(i) : at.u()[i];
      float dh = 0, dc = 0, kept = 0;
      if (layer.cell_state) {
        const float grad = at.c()[i] + get<T>(job.d_cells, at.by_row(row) * hidden + i);
        const float old = at.share(row, layer.width + i);
        du += (1 - old) * grad, kept = old * grad;
      }
      with_unit(saved, i, [&](auto cell, const float* keep, float h) {
        using Cell = decltype(cell);
        float dx[Cell::gates], dr[Cell::gates];
#pragma unroll
        for (int g = 0; g < Cell::gates; ++g) dx[g] = at.x()[g * hidden + i];
        Cell::inner_grad(keep, h, du, dx, dr, dh, dc);
#pragma unroll
        for (int g = 0; g < Cell::gates; ++g) {
          at.x()[g * hidden + i] = dx[g];
          if (g < Cell::direct_gates) at.r()[g * hidden + i] = Cell::additive ? dx[g] : dr[g];
        }
      });
      at.c()[i] = dc + kept;
      if (!projected()) at.h[i] += dh;
    });
    norm_grad(at, at.x(), 0, layer.gates, at.weights().gain_ih, saved + layer.saved.x_hat,
              saved + layer.saved.scales, 0, 2 * size);
    each_gate(0, layer.gates, hidden,
              [&](int i) { put<T>(job.d_projected, at.by_row(row) * size + i, at.x()[i]); });
    recurrent_grad(phases, job.plan.main, at, row, 0, layer.direct_gates);
  }

  // Takes in what step s sends to the state before it through W_hh.
  FASTRNN_INLINE void offer_grad(const Phases<T>& phases, const Visitor& at, int s) const {
    const bool cut = at.cut(s);
    each_unit(job.layer.width, [&](int i) {
      at.h[i] = cut ? 0 : at.h[i] + phases.result(job.plan.main, at.slot, i) * at.mask<T>(i);
    });
    if (cut) each_unit(job.layer.hidden, [&](int i) { at.c()[i] = 0; });
  }

  FASTRNN_INLINE void run() const {
    const Layer& layer = job.layer;
    const int hidden = layer.hidden, width = layer.width, size = layer.gates * hidden;
    Phases<T> phases(job);
    phases.each_sequence([&](const Visitor& at) {
      each_unit(width, [&](int i) { at.h[i] = get<T>(job.d_h_n, at.state() * width + i); });
      each_unit(hidden, [&](int i) { at.c()[i] = get<T>(job.d_c_n, at.state() * hidden + i); });
    });

    const int last = linked() || projected();
    for (int s = phases.longest() - 1; s >= 0; --s) {
#pragma unroll 1
      for (int phase = 0; phase <= last; ++phase) {
        phases.each_sequence([&](const Visitor& at) {
          if (!at.runs(s)) return;
          const int row = at.row(s);
          if (phase == 0 && at.runs(s + 1)) offer_grad(phases, at, s + 1);
          if (phase == 0) finish_grad(phases, at, row);
          if (phase == int(projected())) close_grad(phases, at, row);
          if (phase == last) open_grad(phases, at, row);
        });
        phases.multiply(phase == last ? job.plan.main : job.plan.second);
      }
    }

    phases.each_sequence([&](const Visitor& at) {
      if (at.runs(0)) offer_grad(phases, at, 0);
      each_unit(width, [&](int i) { put<T>(job.d_h0, at.state() * width + i, at.h[i]); });
      each_unit(hidden, [&](int i) { put<T>(job.d_c0, at.state() * hidden + i, at.c()[i]); });
      for (int s = at.length; s < at.padded(); ++s) {
        const Row row = at.by_row(at.row(s));
        each_unit(size, [&](int i) {
          put<T>(job.d_projected, row * size + i, 0);
          put<T>(job.d_recurrent, row * size + i, 0);
        });
        each_unit(hidden, [&](int i) { put<T>(job.link, row * hidden + i, 0); });
        each_unit(width, [&](int i) { put<T>(job.d_new_h, row * width + i, 0); });
      }
    });
  }
};

}  // namespace fastrnn::cuda
