// Layer norm of one row, in place.
#pragma once

#include "cpu/vector.h"

namespace fastrnn::cpu {
namespace {

// values = hat * gain + bias, where hat is the values normalised. `hat` and `scale`, which is
// 1 / deviation, are kept for backward unless they are null.
template <class T>
void normalise(T* values, Range range, const T* gain, const T* bias, T* hat, T* scale) {
  Vector<T> total{}, squares{};
  for_vectors<T>(range,
                 [&](Index i, auto lanes) FASTRNN_LAMBDA { total += lanes.load(values + i); });
  const T mean = sum<T>(total) / range.size();
  for_vectors<T>(range, [&](Index i, auto lanes) FASTRNN_LAMBDA {
    const Vector<T> centred = lanes.only(lanes.load(values + i) - mean);
    squares += centred * centred;
  });
  const T factor = 1 / __builtin_sqrt(sum<T>(squares) / range.size() + cells::kNormEpsilon);
  if (scale) *scale = factor;
  for_vectors<T>(range, [=](Index i, auto lanes) FASTRNN_LAMBDA {
    const Vector<T> normal = (lanes.load(values + i) - mean) * factor;
    if (hat) lanes.store(hat + i, normal);
    const Vector<T> scaled = normal * lanes.load(gain + i);
    lanes.store(values + i, bias ? scaled + lanes.load(bias + i) : scaled);
  });
}

// Turns the gradient of normalise's result into that of its input, and adds to d_gain and d_bias.
template <class T>
void normalise_grad(T* grad, Range range, const T* gain, const T* hat, T scale, T* d_gain,
                    T* d_bias) {
  Vector<T> total{}, along{};
  for_vectors<T>(range, [&](Index i, auto lanes) FASTRNN_LAMBDA {
    const Vector<T> g = lanes.load(grad + i), normal = lanes.load(hat + i);
    lanes.store(d_bias + i, lanes.load(d_bias + i) + g);
    lanes.store(d_gain + i, lanes.load(d_gain + i) + g * normal);
    const Vector<T> d_normal = g * lanes.load(gain + i);
    total += d_normal;
    along += d_normal * normal;
  });
  const T mean = sum<T>(total) / range.size(), slope = sum<T>(along) / range.size();
  for_vectors<T>(range, [=](Index i, auto lanes) FASTRNN_LAMBDA {
    const Vector<T> d_normal = lanes.load(grad + i) * lanes.load(gain + i);
    lanes.store(grad + i, (d_normal - mean - lanes.load(hat + i) * slope) * scale);
  });
}

}  // namespace
}  // namespace fastrnn::cpu
