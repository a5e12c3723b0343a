// Products in bfloat16, at twice the rate of float32 where the processor has the instruction.
// Everything stays float32 in memory, except the two factors of a product: there one word holds
// elements k and k + half of the shared dimension, rounded.
#pragma once

#include "cpu/vector.h"

namespace fastrnn::cpu {
namespace {

template <class T>
constexpr bool kCanPair = kVectorBytes == 64 && sizeof(T) == 4;

template <int Count>
FASTRNN_INLINE Vector<float, Count> pair(Vector<float, Count> low, Vector<float, Count> high) {
  using Words = Vector<uint32_t, Count>;
  const auto rounded = [](Vector<float, Count> x) FASTRNN_LAMBDA {
    return x == x ? (Words)x + 0x8000 : Words{} + 0x7fc00000;  // a NaN could carry into a zero
  };
  return (Vector<float, Count>)(rounded(low) >> 16 | (rounded(high) & 0xffff0000));
}

// sum += the products of both halves of `*word` with both halves of each lane of b.
template <bool Native>
FASTRNN_INLINE void add_pairs(Vector<float>& sum, const float* word, Vector<float> b) {
  using Words = Vector<uint32_t>;
  uint32_t bits;  // as a float, a pair could be taken for a denormal or a NaN
  std::memcpy(&bits, word, sizeof bits);
  const Words a = Words{} + bits;
#ifdef __AVX512F__
  // As assembly, so that no other AVX-512 code can come to depend on this extension.
  if constexpr (Native) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return;
  }
#endif
  sum += (Vector<float>)(a & 0xffff0000) * (Vector<float>)((Words)b & 0xffff0000);
  sum += (Vector<float>)(a << 16) * (Vector<float>)((Words)b << 16);
}

// The pairs of frozen weights are neighbours in k.
inline void round_to_pairs(const float* from, Index size, float* to) {
  for_vectors<float>({0, size}, [=](Index k, auto lanes) FASTRNN_LAMBDA {
    const auto words = (Vector<uint32_t>)pair<kLanes<float>>(lanes.load(from + k), Vector<float>{});
    const auto halves = low_parts<uint16_t>(words);
    std::memcpy(reinterpret_cast<char*>(to) + 2 * k, &halves, sizeof halves);
  });
}

}  // namespace
}  // namespace fastrnn::cpu
