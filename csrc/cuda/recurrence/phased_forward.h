#pragma once

#include "cuda/recurrence/phases.h"

namespace fastrnn::cuda {

template <class T>
struct PhasedForward {
  ScanForward job;

  FASTRNN_INLINE T* saved_row(const Visitor& at, int row) const {
    return job.saved ? static_cast<T*>(job.saved) + at.by_direction(row) * job.layer.saved.size
                     : nullptr;
  }

  // Normalises gates [first, last) of `values` in place if there is a gain, and adds the bias.
  // `hat` and `scales` say where the normalised values and their scales are saved.
  FASTRNN_INLINE void affine(float* values, int first, int last, const void* gain, const void* bias,
                             T* saved, int hat, int scales) const {
    const Layer& layer = job.layer;
    const int hidden = layer.hidden;
    each_group(layer, first, last, [&](int group, int begin, int end) {
      float mean = 0, scale = 0;
      if (gain) {
        const float share = reciprocal(float((end - begin) * hidden));
        each_gate(begin, end, hidden, [&](int i) { mean += values[i]; });
        mean = across_block(mean) * share;
        each_gate(begin, end, hidden,
                  [&](int i) { scale += (values[i] - mean) * (values[i] - mean); });
        scale = reciprocal_root(across_block(scale) * share + float(cells::kNormEpsilon));
        if (thread() == 0) put<T>(saved, int(layer.saved.scales) + scales + group, scale);
      }
      each_gate(begin, end, hidden, [&](int i) {
        float value = values[i];
        if (gain) {
          value = (value - mean) * scale;
          put<T>(saved, hat + i, value);
          value *= parameter<T>(layer, gain, i);
        }
        values[i] = value + parameter<T>(layer, bias, i);
      });
    });
  }

  // Fills gates [first, last) of r from a product.
  FASTRNN_INLINE void recurrent(const Phases<T>& phases, const Product& product, const Visitor& at,
                                int first, int last, T* saved) const {
    const Layer& layer = job.layer;
    const int hidden = layer.hidden;
    each_gate(first, last, hidden,
              [&](int i) { at.r()[i] = phases.result(product, at.slot, i - first * hidden); });
    affine(at.r(), first, last, at.weights().gain_hh, at.weights().b_hh, saved, layer.saved.r_hat,
           norm_groups(layer));
  }

  // From the pre-activations to the link's input.
  FASTRNN_INLINE void open(const Phases<T>& phases, const Visitor& at, int row) const {
    const Layer& layer = job.layer;
    const int hidden = layer.hidden;
    T* saved = saved_row(at, row);
    const int64_t start = at.by_row(row) * layer.gates * hidden;
    each_gate(0, layer.gates, hidden, [&](int i) { at.x()[i] = get<T>(job.projected, start + i); });
    affine(at.x(), 0, layer.gates, at.weights().gain_ih, at.weights().b_ih, saved,
           layer.saved.x_hat, 0);
    recurrent(phases, job.plan.main, at, 0, layer.direct_gates, saved);
    each_unit(hidden, [&](int i) {
      float u = 0;
      Cells::with(layer.cell, [&](auto cell) {
        using Cell = decltype(cell);
        float x[Cell::gates], r[Cell::gates] = {}, keep[Cell::keeps];
#pragma unroll
        for (int g = 0; g < Cell::gates; ++g) {
          x[g] = at.x()[g * hidden + i];
          if (g < Cell::direct_gates) r[g] = at.r()[g * hidden + i];
        }
        Cell::gate(x, r, at.c()[i], keep);
        u = Cell::inner(keep, previous(at, i));
#pragma unroll
        for (int k = 0; k < Cell::keeps; ++k) {
          at.keep()[k * hidden + i] = keep[k];
          put<T>(saved, k * hidden + i, keep[k]);
        }
      });
      at.u()[i] = u;
      if (layer.cell_state) {
        at.c()[i] = zone(at.share(row, layer.width + i), at.c()[i], u);
        put<T>(job.cells, at.by_row(row) * hidden + i, at.c()[i] + at.poison);
      }
      if (linked()) phases.send(job.plan.second, at.slot, i, u * at.mask<T>(i));
    });
  }

  // From the link to the cell's output, which is left in u.
  FASTRNN_INLINE void close(const Phases<T>& phases, const Visitor& at, int row) const {
    const Layer& layer = job.layer;
    const int hidden = layer.hidden;
    const Weights& weights = at.weights();
    T* saved = saved_row(at, row);
    if (linked()) recurrent(phases, job.plan.second, at, layer.direct_gates, layer.gates, saved);
    if (weights.gain_c) normalise_cell(at, saved);
    each_unit(hidden, [&](int i) {
      const float u = linked() ? at.r()[layer.direct_gates * hidden + i] : at.u()[i];
      if (linked() || weights.gain_c) put<T>(saved, layer.saved.u + i, u);
      Cells::with(layer.cell, [&](auto cell) {
        using Cell = decltype(cell);
        float keep[Cell::keeps];
#pragma unroll
        for (int k = 0; k < Cell::keeps; ++k) keep[k] = at.keep()[k * hidden + i];
        at.u()[i] = Cell::output(keep, u, previous(at, i));
      });
      if (projected()) phases.send(job.plan.second, at.slot, i, at.u()[i]);
    });
  }

  FASTRNN_INLINE void normalise_cell(const Visitor& at, T* saved) const {
    affine(at.u(), 0, 1, at.weights().gain_c, at.weights().bias_c, saved, job.layer.saved.u_hat,
           2 * norm_groups(job.layer));
  }

  FASTRNN_INLINE void finish(const Phases<T>& phases, const Visitor& at, int row) const {
    each_unit(job.layer.width, [&](int i) {
      const float fresh = projected() ? phases.result(job.plan.second, at.slot, i) : at.u()[i];
      put<T>(saved_row(at, row), job.layer.saved.h + i, at.h[i]);
      at.h[i] = zone(at.share(row, i), at.h[i], fresh);
      put<T>(job.out, at.by_row(row) * job.layer.width + i, at.h[i] + at.poison);
    });
  }

  // Makes the state ready for step s.
  FASTRNN_INLINE void offer(const Phases<T>& phases, const Visitor& at, int s) const {
    if (at.cut(s)) {
      each_unit(job.layer.width, [&](int i) { at.h[i] = 0; });
      each_unit(job.layer.hidden, [&](int i) { at.c()[i] = 0; });
    }
    each_unit(job.layer.width,
              [&](int i) { phases.send(job.plan.main, at.slot, i, at.h[i] * at.mask<T>(i)); });
  }

  FASTRNN_INLINE bool linked() const { return job.layer.direct_gates < job.layer.gates; }
  FASTRNN_INLINE bool projected() const { return job.layer.weights[0].w_hr; }
  FASTRNN_INLINE float previous(const Visitor& at, int i) const {
    return projected() ? 0 : at.h[i];
  }

  FASTRNN_INLINE void run() const {
    const Layer& layer = job.layer;
    const int hidden = layer.hidden, width = layer.width;
    Phases<T> phases(job);
    phases.each_sequence([&](const Visitor& at) {
      each_unit(width, [&](int i) { at.h[i] = get<T>(job.h0, at.state() * width + i); });
      each_unit(hidden, [&](int i) { at.c()[i] = get<T>(job.c0, at.state() * hidden + i); });
      if (at.runs(0)) offer(phases, at, 0);
    });

    const int longest = phases.longest(), last = linked() || projected();
    for (int s = 0; s < longest; ++s) {
#pragma unroll 1
      for (int phase = 0; phase <= last; ++phase) {
        phases.multiply(phase ? job.plan.second : job.plan.main);
        phases.each_sequence([&](const Visitor& at) {
          if (!at.runs(s)) return;
          const int row = at.row(s);
          if (phase == 0) open(phases, at, row);
          if (phase == int(linked())) close(phases, at, row);
          if (phase < last) return;
          finish(phases, at, row);
          if (at.runs(s + 1)) offer(phases, at, s + 1);
        });
      }
    }

    phases.each_sequence([&](const Visitor& at) {
      each_unit(width,
                [&](int i) { put<T>(job.h_n, at.state() * width + i, at.h[i] + at.poison); });
      each_unit(hidden,
                [&](int i) { put<T>(job.c_n, at.state() * hidden + i, at.c()[i] + at.poison); });
      for (int s = at.length; s < at.padded(); ++s) {
        const Row row = at.by_row(at.row(s));
        each_unit(width, [&](int i) { put<T>(job.out, row * width + i, at.poison); });
        each_unit(hidden, [&](int i) { put<T>(job.cells, row * hidden + i, at.poison); });
      }
    });
  }
};

}  // namespace fastrnn::cuda
