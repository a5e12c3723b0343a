#pragma once

#include "cells/cell.h"

namespace fastrnn::cells {

struct Lstm {
  static constexpr const char* name = "lstm";
  static constexpr int gates = 4, direct_gates = 4, norm_split = 4, keeps = 5;
  static constexpr bool cell_state = true, additive = true;
  enum { I, F, G, O, C };

  template <class V>
  static FASTRNN_INLINE void gate(const V* x, const V* r, V c, V* keep) {
    keep[I] = Math<V>::sigmoid(x[I] + r[I]);
    keep[F] = Math<V>::sigmoid(x[F] + r[F]);
    keep[G] = Math<V>::tanh(x[G] + r[G]);
    keep[O] = Math<V>::sigmoid(x[O] + r[O]);
    keep[C] = c;
  }

  template <class V>
  static FASTRNN_INLINE V inner(const V* keep, V) {
    return keep[F] * keep[C] + keep[I] * keep[G];
  }

  template <class V>
  static FASTRNN_INLINE V output(const V* keep, V u, V) {
    return keep[O] * Math<V>::tanh(u);
  }

  template <class V>
  static FASTRNN_INLINE V output_grad(const V* keep, V u, V, V grad, V* dx, V&) {
    const V squashed = Math<V>::tanh(u);
    dx[O] = grad * squashed * keep[O] * (1 - keep[O]);
    return grad * keep[O] * (1 - squashed * squashed);
  }

  template <class V>
  static FASTRNN_INLINE void inner_grad(const V* keep, V, V du, V* dx, V*, V&, V& dc) {
    dx[I] = du * keep[G] * keep[I] * (1 - keep[I]);
    dx[F] = du * keep[C] * keep[F] * (1 - keep[F]);
    dx[G] = du * keep[I] * (1 - keep[G] * keep[G]);
    dc = du * keep[F];
  }
};

}  // namespace fastrnn::cells
