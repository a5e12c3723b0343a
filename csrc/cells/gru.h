#pragma once

#include "cells/cell.h"

namespace fastrnn::cells {

// What the two forms share: h = (1 - z) tanh(x_n + u) + z h. They differ in u.
struct GruBase {
  static constexpr int gates = 3, norm_split = 2;
  static constexpr bool cell_state = false;
  enum { R, Z, N };  // keep[N] is x_n

  template <class V>
  static FASTRNN_INLINE void gate(const V* x, const V* r, V, V* keep) {
    keep[R] = Math<V>::sigmoid(x[R] + r[R]);
    keep[Z] = Math<V>::sigmoid(x[Z] + r[Z]);
    keep[N] = x[N];
  }

  template <class V>
  static FASTRNN_INLINE V output(const V* keep, V u, V h) {
    const V n = Math<V>::tanh(keep[N] + u);
    return n + keep[Z] * (h - n);
  }

  template <class V>
  static FASTRNN_INLINE V output_grad(const V* keep, V u, V h, V grad, V* dx, V& dh) {
    const V n = Math<V>::tanh(keep[N] + u);
    dx[Z] = grad * (h - n) * keep[Z] * (1 - keep[Z]);
    dx[N] = grad * (1 - keep[Z]) * (1 - n * n);
    dh += grad * keep[Z];
    return dx[N];
  }
};

// torch's form: u = r (W_hn h + b_hn).
struct Gru : GruBase {
  static constexpr const char* name = "gru";
  static constexpr int direct_gates = 3, keeps = 4;
  static constexpr bool additive = false;
  static constexpr int RN = 3;

  template <class V>
  static FASTRNN_INLINE void gate(const V* x, const V* r, V c, V* keep) {
    GruBase::gate(x, r, c, keep);
    keep[RN] = r[N];
  }

  template <class V>
  static FASTRNN_INLINE V inner(const V* keep, V) {
    return keep[R] * keep[RN];
  }

  template <class V>
  static FASTRNN_INLINE void inner_grad(const V* keep, V, V du, V* dx, V* dr, V&, V&) {
    dr[R] = dx[R] = du * keep[RN] * keep[R] * (1 - keep[R]);
    dr[Z] = dx[Z];
    dr[N] = du * keep[R];
  }
};

// Cho's form: u = W_hn (r h) + b_hn, where the product with W_hn is the link.
struct ChoGru : GruBase {
  static constexpr const char* name = "cho_gru";
  static constexpr int direct_gates = 2, keeps = 3;
  static constexpr bool additive = true;

  template <class V>
  static FASTRNN_INLINE V inner(const V* keep, V h) {
    return keep[R] * h;
  }

  template <class V>
  static FASTRNN_INLINE void inner_grad(const V* keep, V h, V du, V* dx, V*, V& dh, V&) {
    dx[R] = du * h * keep[R] * (1 - keep[R]);
    dh += du * keep[R];
  }
};

}  // namespace fastrnn::cells
