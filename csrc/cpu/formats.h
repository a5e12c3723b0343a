// The forms of B that the tiles multiply. B is made of words, each with one or more consecutive
// values of k for one column.
//
// Frozen weights lie alike on every processor: (columns / 16, words of depth, 16). In int8, each
// of those panels ends with two more lines: the columns' scales, and the sums of their weights.
// fastrnn/calls/frozen.py writes them. A row of A is encoded once, by `encode`, to meet them.
#pragma once

#include "cpu/activations.h"
#include "cpu/arena.h"
#include "cpu/bfloat16.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace fastrnn::cpu {
namespace {

constexpr int kTileRows = 6, kPanelVectors = kRegisters / 8, kFrozenPanel = 16;

// Columns in a panel.
template <class T>
constexpr Index kPanel = kPanelVectors * kLanes<T>;

// One value to a word.
template <class T, bool Frozen = false>
struct Plain {
  using Sum = Vector<T>;
  using Row = Vector<T>;
  static constexpr bool kFrozen = Frozen;
  static constexpr int kRows = kTileRows;
  static constexpr Index kColumns = Frozen ? kFrozenPanel : kPanel<T>;

  static FASTRNN_INLINE Row unpack(Vector<T> words) { return words; }
  static FASTRNN_INLINE void add(Sum& sum, const T* a, Index, Row b) { sum += splat(*a) * b; }
  static FASTRNN_INLINE Vector<T> result(Sum sum, const T*, const T*) { return sum; }
};

template <bool Frozen, bool Native>
struct Pairs : Plain<float, Frozen> {
  static FASTRNN_INLINE void add(Vector<float>& sum, const float* a, Index, Vector<float> b) {
    add_pairs<Native>(sum, a, b);
  }
};

// Four int8 weights to a word, and as many activations, which stand for low + step * byte.
// Every form adds exact products in 32 bits, so none saturates.
template <bool Native>
struct Bytes : Plain<float, true> {
  using Sum = Vector<int32_t>;
  using Words = Vector<uint32_t>;
  using Shorts = Vector<int16_t>;
  struct Halves {
    Shorts even, odd;
  };
  using Row = std::conditional_t<Native, Words, Halves>;
  static constexpr int kRows = Native ? kTileRows : 4;
#ifdef __aarch64__
  static constexpr int kZero = Native ? 128 : 0;  // sdot takes signed activations
#else
  static constexpr int kZero = 0;
#endif

  static FASTRNN_INLINE Row unpack(Vector<float> words) {
    if constexpr (Native) {
      return (Words)words;
    } else {
      return {(Shorts)((Vector<uint16_t>)words << 8) >> 8, (Shorts)words >> 8};
    }
  }

  static FASTRNN_INLINE Words spread(const float* word) {
    uint32_t bits;
    std::memcpy(&bits, word, sizeof bits);
    return Words{} + bits;
  }

  // Each lane's two products, added.
  static FASTRNN_INLINE Sum pair_products(Words a, Shorts b) {
#if defined(__AVX512BW__)
    return (Sum)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && FASTRNN_VECTOR_BYTES == 32
    return (Sum)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__x86_64__) && FASTRNN_VECTOR_BYTES == 16
    return (Sum)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    return (Sum)(a & 0xffff) * ((Sum)((Words)b << 16) >> 16) + (Sum)(a >> 16) * ((Sum)b >> 16);
#endif
  }

  // As assembly, so that no other code can come to depend on these extensions.
  static FASTRNN_INLINE void add(Sum& sum, const float* a, Index depth, Row b) {
    if constexpr (!Native) {
      sum += pair_products(spread(a), b.even) + pair_products(spread(a + depth), b.odd);
    } else {
#if defined(__AVX512F__)
      asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(spread(a)), "v"(b));
#elif defined(__AVX2__) && FASTRNN_VECTOR_BYTES == 32
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(spread(a)), "x"(b));
#elif defined(__aarch64__)
      asm(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.16b"
          : "+w"(sum)
          : "w"(spread(a)), "w"(b));
#endif
    }
  }

  static FASTRNN_INLINE Vector<float> result(Sum sum, const float* a, const float* scales) {
    constexpr Whole<float> whole;
    const Vector<float> offset = unfused(a[-2] * whole.load(scales + kFrozenPanel));
    const Vector<float> total =
        unfused(__builtin_convertvector(sum, Vector<float>) * a[-1]) + offset;
    return unfused(total * whole.load(scales));
  }

  // Keeps a product out of a fused multiply-add, which tiles of other shapes might not form.
  static FASTRNN_INLINE Vector<float> unfused(Vector<float> product) {
#if defined(__x86_64__) && (FASTRNN_VECTOR_BYTES < 64 || defined(__AVX512F__))
    asm("" : "+v"(product));
#else
    asm("" : "+m"(product));
#endif
    return product;
  }

  // Each row has a range of its own, so that its result depends on no other.
  // An infinite value saturates the gates, as it would in float32, and NaN spreads.
  static void encode(const float* from, const float* factors, Index size, float* to) {
    const auto read = [=](Index i, auto lanes) FASTRNN_LAMBDA {
      if (!factors) return lanes.load(from + i);
      const Vector<float> value = lanes.load(from + i) * lanes.load(factors + i);
      return Activations<float>::clamp(value, splat(-1e25f), splat(1e25f));
    };
    Vector<float> low = splat(read(0, Part<float>{1})[0]), high = low, poison{};
    for_vectors<float>({0, size}, [&](Index i, auto lanes) FASTRNN_LAMBDA {
      const Vector<float> loaded = read(i, lanes);
      const Vector<float> value = lanes.only(splat(1.f)) > 0 ? loaded : low;
      low = value < low ? value : low, high = value > high ? value : high, poison += loaded * 0;
    });
    const float least = extreme<false>(low), range = extreme<true>(high) - least;
    const float factor = range > 1e-35f ? 255 / range : 0;
    to[-1] = range / 255, to[-2] = least + kZero * to[-1] + sum<float>(poison);
    for_vectors<float>({0, size}, [=](Index i, auto lanes) FASTRNN_LAMBDA {
      // Adding 2^23 rounds, and leaves the integer in the low bits.
      const Words rounded = (Words)((read(i, lanes) - least) * factor + 0x1p23f) - kZero;
      const auto bytes = low_parts<uint8_t>(rounded);
      std::memcpy(reinterpret_cast<char*>(to) + i, &bytes, sizeof bytes);
    });
    const Index depth = Native ? 0 : ceil_div(size, 4);
    for_vectors<float>({0, depth}, [=](Index k, auto lanes) FASTRNN_LAMBDA {
      const Words words = (Words)lanes.load(to + k);
      lanes.store(to + k, (Vector<float>)(words & 0x00ff00ff));
      lanes.store(to + depth + k, (Vector<float>)(words >> 8 & 0x00ff00ff));
    });
  }

 private:
  template <bool Greatest, int Count = kLanes<float>>
  static FASTRNN_INLINE float extreme(Vector<float, Count> v) {
    if constexpr (Count == 2) {
      return (v[0] > v[1]) == Greatest ? v[0] : v[1];
    } else {
      Vector<float, Count / 2> halves[2];
      std::memcpy(halves, &v, sizeof v);
      const auto first = Greatest ? halves[0] > halves[1] : halves[0] < halves[1];
      return extreme<Greatest, Count / 2>(first ? halves[0] : halves[1]);
    }
  }
};

#if defined(__aarch64__) || defined(__AVX512F__) || FASTRNN_VECTOR_BYTES == 32
constexpr bool kHasDotProducts = true;
#else
constexpr bool kHasDotProducts = false;
#endif

// A weight matrix's format, and what the processor has for it.
struct Storage {
  WeightFormat format = kAsValues;
  bool native = false;

  bool frozen() const { return format >= kFrozenFloat; }
  Index words(Index depth) const {
    return ceil_div(depth, format == kFrozenInt8 ? 4 : format == kFrozenBfloat ? 2 : 1);
  }

  // Calls visit(Format{}) for frozen weights.
  template <class Visit>
  FASTRNN_INLINE void with(Visit visit) const {
    if (format == kFrozenFloat) return visit(Plain<float, true>{});
    if (format == kFrozenBfloat) {
      return native ? visit(Pairs<true, kCanPair<float>>{}) : visit(Pairs<true, false>{});
    }
    native ? visit(Bytes<kHasDotProducts>{}) : visit(Bytes<false>{});
  }

  // Room for an encoded row, of which the first line is its header.
  Index encoded_size(Index depth) const {
    return format > kFrozenFloat ? depth / 2 + 3 * kFrozenPanel : 0;
  }

  Rows<const float> encode(Rows<const float> a, Index rows, Index depth, Rows<float> room,
                           const float* factors) const {
    if (format <= kFrozenFloat) return a;
    const Rows<float> to = room.from(0, kFrozenPanel);
    for (Index i = 0; i < rows; ++i) {
      if (format == kFrozenBfloat) {
        round_to_pairs(a[i], depth, to[i]);
      } else {
        native ? Bytes<kHasDotProducts>::encode(a[i], factors, depth, to[i])
               : Bytes<false>::encode(a[i], factors, depth, to[i]);
      }
    }
    return to;
  }
};

// Loads weights that lie in 16 bits, as the user's model has them.
template <WeightFormat Format, int Count, class Lanes>
FASTRNN_INLINE Vector<float, Count> load_narrow(Lanes lanes, const uint16_t* from) {
  using Words = Vector<uint32_t, Count>;
  Vector<uint16_t, Count> narrow{};
  std::memcpy(&narrow, from, 2 * lanes.count);
  Words wide;
#if defined(__AVX512F__)
  if constexpr (Count == 16 && Format == kHalf)
    return _mm512_maskz_cvtph_ps(0xffff, (__m256i)narrow);
  if constexpr (Count == 16)
    wide = (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)narrow);
  else
#elif defined(__F16C__)
  if constexpr (Count == 8 && Format == kHalf) return _mm256_cvtph_ps((__m128i)narrow);
  if constexpr (Count == 8)
    wide = (Words)_mm256_cvtepu16_epi32((__m128i)narrow);
  else
#endif
    wide = __builtin_convertvector(narrow, Words);
  if constexpr (Format == kBfloat) return (Vector<float, Count>)(wide << 16);
  // A normal number has its exponent moved. A denormal one is a count of 2^-24.
  const Words size = wide & 0x7fff,
              moved = (size << 13) + (size >= 0x7c00 ? 0x70000000u : 0x38000000u + Words{});
  const auto small =
      __builtin_convertvector((Vector<int32_t, Count>)size, Vector<float, Count>) * 0x1p-24f;
  return (Vector<float, Count>)((size < 0x400 ? (Words)small : moved) | (wide & 0x8000) << 16);
}

// Reads a matrix that lies as the user's model has it.
template <class T, WeightFormat Format>
struct Source {
  using Value = std::conditional_t<Format == kAsValues, T, uint16_t>;

  template <int Count = kLanes<T>, class Lanes>
  static FASTRNN_INLINE Vector<T, Count> load(Lanes lanes, const Value* from) {
    if constexpr (Format == kAsValues) {
      return lanes.load(from);
    } else {
      return load_narrow<Format, Count>(lanes, from);
    }
  }
  static FASTRNN_INLINE T value(const Value* from) {
    if constexpr (Format == kAsValues) {
      return *from;
    } else {
      return load_narrow<Format, 4>(Part<float>{1}, from)[0];
    }
  }
};

template <class T, class Visit>
FASTRNN_INLINE void with_source(WeightFormat format, Visit visit) {
  if constexpr (sizeof(T) == 4) {
    if (format == kHalf) return visit(Source<T, kHalf>{});
    if (format == kBfloat) return visit(Source<T, kBfloat>{});
  }
  visit(Source<T, kAsValues>{});
}

}  // namespace
}  // namespace fastrnn::cpu
