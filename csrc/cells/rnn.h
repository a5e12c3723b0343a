#pragma once

#include "cells/cell.h"

namespace fastrnn::cells {

// h = activation(x + r)
struct RnnBase {
  static constexpr int gates = 1, direct_gates = 1, norm_split = 1, keeps = 1;
  static constexpr bool cell_state = false, additive = true;

  template <class V>
  static FASTRNN_INLINE void gate(const V* x, const V* r, V, V* keep) {
    keep[0] = x[0] + r[0];
  }

  template <class V>
  static FASTRNN_INLINE V inner(const V* keep, V) {
    return keep[0];
  }

  template <class V>
  static FASTRNN_INLINE void inner_grad(const V*, V, V du, V* dx, V*, V&, V&) {
    dx[0] = du;
  }
};

struct RnnTanh : RnnBase {
  static constexpr const char* name = "rnn_tanh";

  template <class V>
  static FASTRNN_INLINE V output(const V*, V u, V) {
    return Math<V>::tanh(u);
  }

  template <class V>
  static FASTRNN_INLINE V output_grad(const V*, V u, V, V grad, V*, V&) {
    const V h = Math<V>::tanh(u);
    return grad * (1 - h * h);
  }
};

struct RnnRelu : RnnBase {
  static constexpr const char* name = "rnn_relu";

  template <class V>
  static FASTRNN_INLINE V output(const V*, V u, V) {
    return Math<V>::unless_nonpositive(u, u);
  }

  template <class V>
  static FASTRNN_INLINE V output_grad(const V*, V u, V, V grad, V*, V&) {
    return Math<V>::unless_nonpositive(u, grad);
  }
};

}  // namespace fastrnn::cells
