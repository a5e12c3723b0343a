// exp, sigmoid and tanh on vectors, to a few units in the last place. NaN stays NaN.
#pragma once

#include "cpu/vector.h"

namespace fastrnn::cpu {
namespace {

template <class T>
struct Activations {
  using V = Vector<T>;
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr T kLimit = kSingle ? 87 : 708;  // exp of it, and of its negative, is normal

  // exp(x) = power (1 + rest). Keeping the two apart keeps exp(x) - 1 exact near zero.
  struct Split {
    V power, rest;
  };

  static FASTRNN_INLINE Split split_exp(V x) {
    constexpr int mantissa = kSingle ? 23 : 52, degree = kSingle ? 6 : 13;
    // Adding this rounds to an integer, and leaves it, biased as an exponent, in the low bits.
    constexpr T round = T(3) * (Bits<T>{1} << (mantissa - 1)) + (kSingle ? 127 : 1023);
    constexpr T ln2_high = 0.693359375, ln2_low = -2.1219444005469058277e-4;
    x = clamp(x, splat(-kLimit), splat(kLimit));
    const V shifted = x * T(1.4426950408889634074) + round, n = shifted - round;
    const V r = x - n * ln2_high - n * ln2_low;
    V series = splat(kInverseFactorials[degree]);
#pragma GCC unroll 16
    for (int i = degree - 1; i >= 2; --i) series = series * r + kInverseFactorials[i];
    return {(V)((Vector<Bits<T>>)shifted << mantissa), r * r * series + r};
  }

  static FASTRNN_INLINE V exp(V x) {
    const Split e = split_exp(x);
    return x < -kLimit ? V{} : e.power * e.rest + e.power;
  }

  static FASTRNN_INLINE V sigmoid(V x) {
    const Split e = split_exp(-x);
    return 1 / (e.power * e.rest + (e.power + 1));
  }

  static FASTRNN_INLINE V tanh(V x) {
    const Split e = split_exp(x + x);
    const V less_one = e.power * e.rest + (e.power - 1);
    return less_one / (less_one + 2);
  }

  static FASTRNN_INLINE V clamp(V x, V low, V high) {
#if defined(__x86_64__) && (FASTRNN_VECTOR_BYTES < 64 || defined(__AVX512F__))
    // GCC makes single min and max instructions of these only if it cannot see the bounds.
    asm("" : "+v"(low), "+v"(high));
#endif
    x = low > x ? low : x;
    return high < x ? high : x;
  }

 protected:
  static constexpr T kInverseFactorials[] = {1.0,
                                             1.0,
                                             1.0 / 2,
                                             1.0 / 6,
                                             1.0 / 24,
                                             1.0 / 120,
                                             1.0 / 720,
                                             1.0 / 5040,
                                             1.0 / 40320,
                                             1.0 / 362880,
                                             1.0 / 3628800,
                                             1.0 / 39916800,
                                             1.0 / 479001600,
                                             1.0 / 6227020800};
};

}  // namespace
}  // namespace fastrnn::cpu

namespace fastrnn::cells {

template <class V>
struct Math {
  using Of = cpu::Activations<std::decay_t<decltype(V{}[0])>>;
  static FASTRNN_INLINE V sigmoid(V x) { return Of::sigmoid(x); }
  static FASTRNN_INLINE V tanh(V x) { return Of::tanh(x); }
};

}  // namespace fastrnn::cells
