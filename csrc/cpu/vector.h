// SIMD vectors on the compiler's extensions, and loops over them.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cells/cell.h"
#include "cpu/jobs.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define FASTRNN_LAMBDA __attribute__((always_inline))

namespace fastrnn::cpu {
namespace {

constexpr int kVectorBytes = FASTRNN_VECTOR_BYTES;
#ifdef __aarch64__
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;
#endif

template <class T, int Count>
struct VectorType {
  typedef T type __attribute__((vector_size(Count * sizeof(T))));
  typedef T unaligned __attribute__((vector_size(Count * sizeof(T)), aligned(sizeof(T))));
};

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Count = kLanes<T>>
using Vector = typename VectorType<T, Count>::type;

// The integer that is as wide as T.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class T>
FASTRNN_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

// Adds a vector's halves until `Left` lanes are left.
template <class T, int Left, int Count = kLanes<T>>
FASTRNN_INLINE Vector<T, Left> fold(Vector<T, Count> v) {
  if constexpr (Count == Left) {
    return v;
  } else {
    Vector<T, Count / 2> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return fold<T, Left, Count / 2>(halves[0] + halves[1]);
  }
}

template <class T>
FASTRNN_INLINE T sum(Vector<T> v) {
  const Vector<T, 2> pair = fold<T, 2>(v);
  return pair[0] + pair[1];
}

// Picks four of the eight lanes of a and b.
template <int I, int J, int K, int L, class T>
FASTRNN_INLINE Vector<T, 4> shuffle(Vector<T, 4> a, Vector<T, 4> b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, I, J, K, L);
#else
  return __builtin_shuffle(a, b, Vector<Bits<T>, 4>{I, J, K, L});
#endif
}

// The sums of four vectors.
template <class T>
FASTRNN_INLINE Vector<T, 4> four_sums(const Vector<T>* v) {
  if constexpr (kLanes<T> < 4) {
    return Vector<T, 4>{sum<T>(v[0]), sum<T>(v[1]), sum<T>(v[2]), sum<T>(v[3])};
  } else {
    const auto pairs = [](Vector<T, 4> a, Vector<T, 4> b) FASTRNN_LAMBDA {
      return shuffle<0, 2, 4, 6, T>(a, b) + shuffle<1, 3, 5, 7, T>(a, b);
    };
    return pairs(pairs(fold<T, 4>(v[0]), fold<T, 4>(v[1])),
                 pairs(fold<T, 4>(v[2]), fold<T, 4>(v[3])));
  }
}

// The low bits of each lane. Left to itself, GCC takes them one lane at a time.
template <class Narrow>
FASTRNN_INLINE Vector<Narrow, kLanes<float>> low_parts(Vector<uint32_t> words) {
  using Result = Vector<Narrow, kLanes<float>>;
#ifdef __AVX512F__
  if constexpr (sizeof(Narrow) == 1) {
    return (Result)_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)words);
  } else {
    return (Result)_mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)words);
  }
#else
  const auto halves = __builtin_convertvector(words, Vector<uint16_t, kLanes<float>>);
  return __builtin_convertvector(halves, Result);
#endif
}

// Access to all of a vector's lanes.
template <class T, int Count = kLanes<T>>
struct Whole {
  using Unaligned = typename VectorType<T, Count>::unaligned;
  static constexpr Index count = Count;

  FASTRNN_INLINE Vector<T, Count> load(const T* from) const {
    return *reinterpret_cast<const Unaligned*>(from);
  }
  FASTRNN_INLINE void store(T* to, Vector<T, Count> v) const {
    *reinterpret_cast<Unaligned*>(to) = v;
  }
  FASTRNN_INLINE Vector<T, Count> only(Vector<T, Count> v) const { return v; }
};

// Access to its first `count` lanes. The others load as zero, and their memory is not touched.
template <class T>
struct Part {
  Index count;

  FASTRNN_INLINE auto mask() const {
    static constexpr T lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return Whole<T>{}.load(lanes) < static_cast<T>(count);
  }

  FASTRNN_INLINE Vector<T> only(Vector<T> v) const { return mask() ? v : Vector<T>{}; }

  FASTRNN_INLINE Vector<T> load(const T* from) const {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
    if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#elif defined(__AVX2__) && FASTRNN_VECTOR_BYTES == 32
    if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(from, (__m256i)mask());
    if constexpr (sizeof(T) == 8) return _mm256_maskload_pd(from, (__m256i)mask());
#else
    Vector<T> v{};
    for (int i = 0; i < kLanes<T>; ++i) v[i] = i < count ? from[i] : 0;
    return v;
#endif
  }

  FASTRNN_INLINE void store(T* to, Vector<T> v) const {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
    if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, (1u << count) - 1, v);
#elif defined(__AVX2__) && FASTRNN_VECTOR_BYTES == 32
    if constexpr (sizeof(T) == 4) _mm256_maskstore_ps(to, (__m256i)mask(), v);
    if constexpr (sizeof(T) == 8) _mm256_maskstore_pd(to, (__m256i)mask(), v);
#else
    for (int i = 0; i < kLanes<T>; ++i) {
      if (i < count) to[i] = v[i];
    }
#endif
  }
};

// Loads booleans as 0 and 1.
template <class T, class Lanes>
FASTRNN_INLINE Vector<T> load_flags(Lanes lanes, const uint8_t* from) {
  Vector<Bits<T>> flags{};
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<T>; ++i) flags[i] = i < lanes.count ? from[i] : 0;
  return flags != 0 ? splat<T>(1) : Vector<T>{};
}

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// Part `part` of [0, size) cut into `parts`, at multiples of `grain`.
inline Range share(Index size, Index part, Index parts, Index grain = 1) {
  const Index grains = ceil_div(size, grain);
  return {min(size, grains * part / parts * grain), min(size, grains * (part + 1) / parts * grain)};
}

// Calls body(i, lanes) for each vector in the range, where `lanes` is a Whole or a Part.
template <class T, class Body>
FASTRNN_INLINE void for_vectors(Range range, Body body) {
  Index i = range.begin;
  for (; i + kLanes<T> <= range.end; i += kLanes<T>) body(i, Whole<T>{});
  if (i < range.end) body(i, Part<T>{range.end - i});
}

// A null source is zero.
template <class T>
FASTRNN_INLINE void copy(T* to, const T* from, Range range) {
  for_vectors<T>(range, [=](Index i, auto lanes) FASTRNN_LAMBDA {
    lanes.store(to + i, from ? lanes.load(from + i) : Vector<T>{});
  });
}

template <class T>
FASTRNN_INLINE void clear(T* to, Range range) {
  copy<T>(to, nullptr, range);
}

// to += scale * from
template <class T>
FASTRNN_INLINE void add(T* to, const T* from, Range range, T scale = 1) {
  for_vectors<T>(range, [=](Index i, auto lanes) FASTRNN_LAMBDA {
    lanes.store(to + i, lanes.load(to + i) + scale * lanes.load(from + i));
  });
}

template <class T>
FASTRNN_INLINE T dot(const T* a, const T* b, Index size) {
  Vector<T> even{}, odd{};  // two chains, to hide half of the latency
  for_vectors<T>({0, size}, [&](Index i, auto lanes) FASTRNN_LAMBDA {
    const Vector<T> next = even + lanes.load(a + i) * lanes.load(b + i);
    even = odd;
    odd = next;
  });
  return sum<T>(even + odd);
}

}  // namespace
}  // namespace fastrnn::cpu
