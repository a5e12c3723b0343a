// The further functions of users' cells, on vectors, to a few units in the last place.
#pragma once

#include "cpu/activations.h"

namespace fastrnn::cpu {
namespace {

template <class T>
struct Functions : Activations<T> {
  using V = Vector<T>;
  using Words = Vector<Bits<T>>;
  using Activations<T>::kSingle;
  static constexpr int kMantissa = kSingle ? 23 : 52;
  static constexpr Bits<T> kSign = Bits<T>{1} << (8 * sizeof(T) - 1);
  static constexpr T kWhole = Bits<T>{1} << kMantissa;  // from here on, every number is an integer
  static constexpr T kInfinity = __builtin_inf();

  static FASTRNN_INLINE V abs(V x) { return (V)((Words)x & ~kSign); }
  static FASTRNN_INLINE V with_sign(V size, V x) { return (V)((Words)size | ((Words)x & kSign)); }

  static FASTRNN_INLINE V floor(V x) {
    const V nearest = abs(x) < kWhole ? with_sign(abs(x) + kWhole - kWhole, x) : x;
    return nearest > x ? nearest - 1 : nearest;
  }

  static FASTRNN_INLINE V sqrt(V x) {
#if defined(__AVX512F__)
    if constexpr (kSingle) return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__) && FASTRNN_VECTOR_BYTES == 32
    if constexpr (kSingle) return _mm256_sqrt_ps(x);
#endif
    return by_lane(x, [](double lane) { return __builtin_sqrt(lane); });
  }

  // Squaring the root's power of two overflows and underflows where the true value does.
  static FASTRNN_INLINE V exp(V x) {
    const auto root = Activations<T>::split_exp(x * T(0.5));
    return (root.rest * (root.rest + 2) + 1) * root.power * root.power;
  }

  // With x = 2^e m and s = (m - 1) / (m + 1), log m is 2 atanh s.
  static FASTRNN_INLINE V log(V x) {
    const Words low = (Words)splat(T(0.70710678118654752)), one = (Words)splat(T(1));
    const Words biased = ((Words)x + (one - low)) >> kMantissa;
    const V m = (V)((Words)x - (biased << kMantissa) + one), s = (m - 1) / (m + 1);
    const V e = (V)(biased | (Words)splat(kWhole)) - (kWhole + (kSingle ? 127 : 1023));
    V series{};
#pragma GCC unroll 16
    for (int n = kSingle ? 4 : 10; n >= 0; --n) series = series * (s * s) + T(2) / (2 * n + 1);
    const V usual = x < kInfinity ? e * T(0.69314718055994531) + s * series : x;
    return x > 0 ? usual : x == 0 ? splat(-kInfinity) : splat(T(__builtin_nan("")));
  }

  template <bool Cosine>
  static FASTRNN_INLINE V sin(V x) {
    if (!kSingle || sum<T>(abs(x) < 8192 ? V{} : splat(T(1)))) {
      const V exact =
          by_lane(x, [](double a) { return Cosine ? __builtin_cos(a) : __builtin_sin(a); });
      return kSingle ? abs(x) < 8192 ? small_sin<Cosine>(x) : exact : exact;
    }
    return small_sin<Cosine>(x);
  }

  // Its series, and past 1 formula 7.1.26 of Abramowitz and Stegun.
  static FASTRNN_INLINE V erf(V x) {
    if (!kSingle) return by_lane(x, [](double lane) { return __builtin_erf(lane); });
    V series{}, tail{};
#pragma GCC unroll 16
    for (int n = 10; n >= 0; --n) {
      series = series * -(x * x) + Activations<T>::kInverseFactorials[n] / (2 * n + 1);
    }
    constexpr T factors[] = {1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592};
    const V t = 1 / (1 + T(0.3275911) * abs(x));
#pragma GCC unroll 8
    for (const T factor : factors) tail = (tail + factor) * t;
    const V large = with_sign(1 - tail * Activations<T>::exp(-(x * x)), x);
    return abs(x) < 1 ? x * series * T(1.1283791670955126) : large;
  }

 private:
  template <class Function>
  static __attribute__((noinline)) V by_lane(V x, Function function) {
    for (int i = 0; i < kLanes<T>; ++i) x[i] = function(x[i]);
    return x;
  }

  // Takes off quarter turns, in three parts whose products are exact.
  template <bool Cosine>
  static FASTRNN_INLINE V small_sin(V x) {
    const V shifted = x * T(0.63661977236758134) + T(1.5) * kWhole, n = shifted - T(1.5) * kWhole;
    const V r = x - n * T(1.5703125) - n * T(4.837512969970703125e-4) - n * T(7.5497899548918e-8);
    V odd{}, even{};
#pragma GCC unroll 8
    for (int i = 5; i >= 0; --i) {
      odd = odd * -(r * r) + Activations<T>::kInverseFactorials[2 * i + 1];
      even = even * -(r * r) + Activations<T>::kInverseFactorials[2 * i];
    }
    const Words quarter = (Words)shifted + Bits<T>{Cosine};
    const V value = (quarter & 1) != 0 ? even : odd * r;
    return (quarter & 2) != 0 ? -value : value;
  }
};

}  // namespace
}  // namespace fastrnn::cpu
