// Made by scripts/generate_cells.py from fastrnn/cells/built_in.py. Change those, and not this.
// clang-format off
#pragma once

#include "cells/cell.h"

namespace fastrnn::cells {

struct Lstm {
  static constexpr const char* name = "lstm";
  static constexpr int gates = 4, direct_gates = 4, norm_split = 4, keeps = 5;
  static constexpr bool cell_state = true, additive = true;

  template <class V>
  static FASTRNN_INLINE void gate(const V* x, const V* r, V c, V* keep) {
    const auto t0 = x[0] + r[0];
    const auto t1 = Math<V>::sigmoid(t0);
    const auto t2 = x[1] + r[1];
    const auto t3 = Math<V>::sigmoid(t2);
    const auto t4 = x[2] + r[2];
    const auto t5 = Math<V>::tanh(t4);
    const auto t6 = x[3] + r[3];
    const auto t7 = Math<V>::sigmoid(t6);
    keep[0] = t1;
    keep[1] = t3;
    keep[2] = t5;
    keep[3] = t7;
    keep[4] = c;
  }

  template <class V>
  static FASTRNN_INLINE V inner(const V* keep, V) {
    const auto t0 = keep[1] * keep[4];
    const auto t1 = keep[0] * keep[2];
    const auto t2 = t0 + t1;
    return t2;
  }

  template <class V>
  static FASTRNN_INLINE V output(const V* keep, V u, V) {
    const auto t0 = Math<V>::tanh(u);
    const auto t1 = keep[3] * t0;
    return t1;
  }

  template <class V>
  static FASTRNN_INLINE V output_grad(const V* keep, V u, V, V grad, V* dx, V&) {
    const auto t0 = Math<V>::tanh(u);
    const auto t1 = grad * t0;
    const auto t2 = keep[3] * keep[3];
    const auto t3 = keep[3] - t2;
    const auto t4 = t1 * t3;
    const auto t5 = grad * keep[3];
    const auto t6 = t0 * t0;
    const auto t7 = (V{} + 1) - t6;
    const auto t8 = t5 * t7;
    dx[3] = t4;
    return t8;
  }

  template <class V>
  static FASTRNN_INLINE void inner_grad(const V* keep, V, V du, V* dx, V*, V&, V& dc) {
    const auto t0 = du * keep[2];
    const auto t1 = keep[0] * keep[0];
    const auto t2 = keep[0] - t1;
    const auto t3 = t0 * t2;
    const auto t4 = du * keep[4];
    const auto t5 = keep[1] * keep[1];
    const auto t6 = keep[1] - t5;
    const auto t7 = t4 * t6;
    const auto t8 = du * keep[0];
    const auto t9 = keep[2] * keep[2];
    const auto t10 = (V{} + 1) - t9;
    const auto t11 = t8 * t10;
    const auto t12 = du * keep[1];
    dx[0] = t3;
    dx[1] = t7;
    dx[2] = t11;
    dc = t12;
  }
};

struct Gru {
  static constexpr const char* name = "gru";
  static constexpr int gates = 3, direct_gates = 3, norm_split = 2, keeps = 4;
  static constexpr bool cell_state = false, additive = false;

  template <class V>
  static FASTRNN_INLINE void gate(const V* x, const V* r, V, V* keep) {
    const auto t0 = x[0] + r[0];
    const auto t1 = Math<V>::sigmoid(t0);
    const auto t2 = x[1] + r[1];
    const auto t3 = Math<V>::sigmoid(t2);
    const auto t4 = t1 * r[2];
    const auto t5 = x[2] + t4;
    const auto t6 = Math<V>::tanh(t5);
    keep[0] = t1;
    keep[1] = t3;
    keep[2] = r[2];
    keep[3] = t6;
  }

  template <class V>
  static FASTRNN_INLINE V inner(const V* keep, V h) {
    const auto t0 = h - keep[3];
    const auto t1 = keep[1] * t0;
    const auto t2 = keep[3] + t1;
    return t2;
  }

  template <class V>
  static FASTRNN_INLINE V output(const V*, V u, V) {
    return u;
  }

  template <class V>
  static FASTRNN_INLINE V output_grad(const V*, V, V, V grad, V*, V&) {
    return grad;
  }

  template <class V>
  static FASTRNN_INLINE void inner_grad(const V* keep, V h, V du, V* dx, V* dr, V& dh, V&) {
    const auto t0 = du * keep[1];
    const auto t1 = du - t0;
    const auto t2 = keep[3] * keep[3];
    const auto t3 = (V{} + 1) - t2;
    const auto t4 = t1 * t3;
    const auto t5 = t4 * keep[2];
    const auto t6 = keep[0] * keep[0];
    const auto t7 = keep[0] - t6;
    const auto t8 = t5 * t7;
    const auto t9 = h - keep[3];
    const auto t10 = du * t9;
    const auto t11 = keep[1] * keep[1];
    const auto t12 = keep[1] - t11;
    const auto t13 = t10 * t12;
    const auto t14 = t4 * keep[0];
    dx[0] = t8;
    dx[1] = t13;
    dx[2] = t4;
    dr[0] = t8;
    dr[1] = t13;
    dr[2] = t14;
    dh += t0;
  }
};

struct ChoGru {
  static constexpr const char* name = "cho_gru";
  static constexpr int gates = 3, direct_gates = 2, norm_split = 2, keeps = 3;
  static constexpr bool cell_state = false, additive = true;

  template <class V>
  static FASTRNN_INLINE void gate(const V* x, const V* r, V, V* keep) {
    const auto t0 = x[0] + r[0];
    const auto t1 = Math<V>::sigmoid(t0);
    const auto t2 = x[1] + r[1];
    const auto t3 = Math<V>::sigmoid(t2);
    keep[0] = x[2];
    keep[1] = t1;
    keep[2] = t3;
  }

  template <class V>
  static FASTRNN_INLINE V inner(const V* keep, V h) {
    const auto t0 = keep[1] * h;
    return t0;
  }

  template <class V>
  static FASTRNN_INLINE V output(const V* keep, V u, V h) {
    const auto t0 = keep[0] + u;
    const auto t1 = Math<V>::tanh(t0);
    const auto t2 = h - t1;
    const auto t3 = keep[2] * t2;
    const auto t4 = t1 + t3;
    return t4;
  }

  template <class V>
  static FASTRNN_INLINE V output_grad(const V* keep, V u, V h, V grad, V* dx, V& dh) {
    const auto t0 = keep[0] + u;
    const auto t1 = Math<V>::tanh(t0);
    const auto t2 = h - t1;
    const auto t3 = grad * t2;
    const auto t4 = keep[2] * keep[2];
    const auto t5 = keep[2] - t4;
    const auto t6 = t3 * t5;
    const auto t7 = grad * keep[2];
    const auto t8 = grad - t7;
    const auto t9 = t1 * t1;
    const auto t10 = (V{} + 1) - t9;
    const auto t11 = t8 * t10;
    dx[1] = t6;
    dx[2] = t11;
    dh += t7;
    return t11;
  }

  template <class V>
  static FASTRNN_INLINE void inner_grad(const V* keep, V h, V du, V* dx, V*, V& dh, V&) {
    const auto t0 = du * h;
    const auto t1 = keep[1] * keep[1];
    const auto t2 = keep[1] - t1;
    const auto t3 = t0 * t2;
    const auto t4 = du * keep[1];
    dx[0] = t3;
    dh += t4;
  }
};

struct RnnTanh {
  static constexpr const char* name = "rnn_tanh";
  static constexpr int gates = 1, direct_gates = 1, norm_split = 1, keeps = 1;
  static constexpr bool cell_state = false, additive = true;

  template <class V>
  static FASTRNN_INLINE void gate(const V* x, const V* r, V, V* keep) {
    const auto t0 = x[0] + r[0];
    const auto t1 = Math<V>::tanh(t0);
    keep[0] = t1;
  }

  template <class V>
  static FASTRNN_INLINE V inner(const V* keep, V) {
    return keep[0];
  }

  template <class V>
  static FASTRNN_INLINE V output(const V*, V u, V) {
    return u;
  }

  template <class V>
  static FASTRNN_INLINE V output_grad(const V*, V, V, V grad, V*, V&) {
    return grad;
  }

  template <class V>
  static FASTRNN_INLINE void inner_grad(const V* keep, V, V du, V* dx, V*, V&, V&) {
    const auto t0 = keep[0] * keep[0];
    const auto t1 = (V{} + 1) - t0;
    const auto t2 = du * t1;
    dx[0] = t2;
  }
};

struct RnnRelu {
  static constexpr const char* name = "rnn_relu";
  static constexpr int gates = 1, direct_gates = 1, norm_split = 1, keeps = 1;
  static constexpr bool cell_state = false, additive = true;

  template <class V>
  static FASTRNN_INLINE void gate(const V* x, const V* r, V, V* keep) {
    const auto t0 = x[0] + r[0];
    keep[0] = t0;
  }

  template <class V>
  static FASTRNN_INLINE V inner(const V* keep, V) {
    const auto t0 = keep[0] <= V{};
    const auto t1 = t0 ? V{} : keep[0];
    return t1;
  }

  template <class V>
  static FASTRNN_INLINE V output(const V*, V u, V) {
    return u;
  }

  template <class V>
  static FASTRNN_INLINE V output_grad(const V*, V, V, V grad, V*, V&) {
    return grad;
  }

  template <class V>
  static FASTRNN_INLINE void inner_grad(const V* keep, V, V du, V* dx, V*, V&, V&) {
    const auto t0 = keep[0] <= V{};
    const auto t1 = t0 ? V{} : du;
    dx[0] = t1;
  }
};

using All = List<Lstm, Gru, ChoGru, RnnTanh, RnnRelu>;

}  // namespace fastrnn::cells
