// Conversions, activations and sums across threads.
#pragma once

#include <hardware.h>

#include <cmath>
#include <type_traits>

namespace fastrnn::cuda {

FASTRNN_INLINE float widen(float x) { return x; }
FASTRNN_INLINE float widen(BFloat x) { return as_float(uint32_t(x.bits) << 16); }
FASTRNN_INLINE void convert(float x, float& to) { to = x; }
FASTRNN_INLINE float not_a_number() { return as_float(0x7fffffff); }
FASTRNN_INLINE float exponential(float x) { return power_of_two(x * 1.4426950409f); }

template <class N>
FASTRNN_INLINE N lesser(N a, N b) {
  return a < b ? a : b;
}
template <class N>
FASTRNN_INLINE N greater(N a, N b) {
  return a > b ? a : b;
}

// V values from index `i` of an array of T, or zeros where there is no array.
template <class T, int V>
FASTRNN_INLINE Pack<T, V> load(const void* array, int64_t i) {
  if (!array) return {};
  return *reinterpret_cast<const Pack<T, V>*>(static_cast<const T*>(array) + i);
}

// The other way.
template <class T, int V, class Index>
FASTRNN_INLINE void write(void* array, Index i, const float (&values)[V]) {
  Pack<T, V> pack;
#pragma unroll
  for (int v = 0; v < V; ++v) convert(values[v], pack.at[v]);
  *reinterpret_cast<Pack<T, V>*>(static_cast<T*>(array) + i) = pack;
}

template <class T, int V>
FASTRNN_INLINE void store(void* array, int64_t i, const float (&values)[V]) {
  if (array) write<T>(array, i, values);
}

template <class T, int V>
FASTRNN_INLINE void scale(float (&values)[V], const void* factors, int64_t i) {
  const auto pack = load<T, V>(factors, i);
#pragma unroll
  for (int v = 0; v < V; ++v) values[v] *= widen(pack.at[v]);
}

template <class T>
FASTRNN_INLINE float get(const void* array, int64_t i) {
  return widen(load<T, 1>(array, i).at[0]);
}

template <class T>
FASTRNN_INLINE void put(void* array, int64_t i, float value) {
  if (array) convert(value, static_cast<T*>(array)[i]);
}

// V values as they lie in memory. Taking them apart only when they are used saves registers, and
// keeps the thread from waiting for the load before then.
template <class T, int V>
struct Raw {
  static constexpr int kBytes = sizeof(T) * V;
  Pack<uint32_t, (kBytes + 3) / 4> words;

  FASTRNN_INLINE void read(const void* array, int64_t i) {
    const T* from = static_cast<const T*>(array) + i;
    if constexpr (kBytes < 4) {
      using Bits = std::conditional_t<kBytes == 1, uint8_t, uint16_t>;
      words.at[0] = *reinterpret_cast<const Bits*>(from);
    } else {
      words = *reinterpret_cast<const decltype(words)*>(from);
    }
  }

  FASTRNN_INLINE auto operator[](int v) const {
    const uint32_t bits = words.at[v * sizeof(T) / 4] >> (v * sizeof(T) % 4 * 8);
    if constexpr (sizeof(T) == 1) {
      return uint8_t(bits);
    } else if constexpr (sizeof(T) == 2) {
      return widen(T{uint16_t(bits)});
    } else {
      return as_float(bits);
    }
  }
};

// A sequence's length, clamped, and what to add to its results: NaN if it was out of range.
struct Length {
  int steps;
  float poison;
};

FASTRNN_INLINE Length length_of(const int64_t* lengths, int64_t sequence, int64_t steps) {
  const int64_t given = lengths ? lengths[sequence] : steps;
  const int64_t clamped = greater<int64_t>(0, lesser(given, steps));
  return {int(clamped), given == clamped ? 0.f : not_a_number()};
}

struct Add {
  FASTRNN_INLINE float operator()(float a, float b) const { return a + b; }
};
struct Max {
  FASTRNN_INLINE float operator()(float a, float b) const { return greater(a, b); }
};

template <class Combine = Add>
FASTRNN_INLINE float across_warp(float x) {
#pragma unroll
  for (int lanes = 16; lanes; lanes /= 2) x = Combine{}(x, shuffle_xor(x, lanes));
  return x;
}

constexpr int kReductionBytes = 4 * kWarps;

// Every thread gets the same result. Uses the first kReductionBytes of shared memory.
template <class Combine = Add>
FASTRNN_INLINE float across_block(float x) {
  float* partial = reinterpret_cast<float*>(shared_memory());
  x = across_warp<Combine>(x);
  if (thread() % 32 == 0) partial[thread() / 32] = x;
  sync_block();
  x = partial[0];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) x = Combine{}(x, partial[warp]);
  sync_block();
  return x;
}

}  // namespace fastrnn::cuda

template <>
struct fastrnn::cells::Math<float> {
  static FASTRNN_INLINE float sigmoid(float x) {
    return cuda::reciprocal(1 + cuda::exponential(-x));
  }

  // The series keeps the relative error small near zero, where the other form cancels.
  static FASTRNN_INLINE float tanh(float x) {
    const float square = x * x;
    const float series = x + x * square * (square * (2.f / 15 - square * (17.f / 315)) - 1.f / 3);
    return square < 0.04f ? series : 2 * sigmoid(2 * x) - 1;
  }
};
