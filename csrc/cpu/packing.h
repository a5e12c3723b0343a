// The right-hand side of a matrix product, in the forms that gemm.h reads.
#pragma once

#include "cpu/formats.h"

namespace fastrnn::cpu {
namespace {

// B, with `depth` rows. Element (k, n) is at
//   data[n / kPanel * panel_stride + k * stride + n % kPanel]   in panels, whose last vector can be
//                                                                read whole
//   data[n * stride + k]                                        transposed
template <class T>
struct Operand {
  const T* data;
  Index depth, columns, stride, panel_stride;
  bool transposed;
  Index paired_depth = 0;  // if not 0, the true depth of panels that hold bfloat16 pairs
  Storage storage = {};    // of frozen panels, or of a transposed B
};

template <class T>
constexpr Index packed_size(Index depth, Index columns) {
  return depth * round_up(columns, kPanel<T>);
}

template <class T>
Operand<T> packed(const T* buffer, Index depth, Index columns) {
  return {buffer, depth, columns, kPanel<T>, depth * kPanel<T>, false};
}

// What pair_up makes of a packed B. Short products would not repay the rounding.
template <class T>
Operand<T> paired(Operand<T> b, bool allowed) {
  if (kCanPair<T> && allowed && b.depth >= 32) {
    b.paired_depth = b.depth;
    b.depth = ceil_div(b.depth, 2);
  }
  return b;
}

// Rounds a packed B to bfloat16 pairs, in place, if that is allowed and pays.
template <class T>
Operand<T> pair_up(const Operand<T>& packed, bool allowed) {
  const Operand<T> b = paired(packed, allowed);
  if constexpr (kCanPair<T>) {
    constexpr Whole<T> whole;
    for (Index n = 0; b.paired_depth && n < b.columns; n += kPanel<T>) {
      T* low = const_cast<T*>(b.data) + n / kPanel<T> * b.panel_stride;
      for (Index k = 0; k < b.depth; ++k, low += kPanel<T>) {
        const T* high = k + b.depth < b.paired_depth ? low + b.depth * kPanel<T> : nullptr;
        for (Index i = 0; i < min(kPanel<T>, b.columns - n); i += kLanes<T>) {
          const Vector<T> partner = high ? whole.load(high + i) : Vector<T>{};
          whole.store(low + i, pair<kLanes<T>>(whole.load(low + i), partner));
        }
      }
    }
  }
  return b;
}

// A matrix where it lies. Its last vector must be readable.
template <class T>
Operand<T> in_place(Rows<const T> b, Index depth, Index columns) {
  return {b[0], depth, columns, b.stride, kPanel<T>, false};
}

// Packs B from its rows.
template <class T>
Operand<T> pack(Rows<const T> b, Index depth, Index columns, T* buffer, bool bfloat16) {
  constexpr Index kRowsAtOnce = 8;  // few enough streams for the prefetcher, and whole lines out
  for (Index first = 0; first < depth; first += kRowsAtOnce) {
    const Index count = min(kRowsAtOnce, depth - first);
    const T* rows[kRowsAtOnce];
    for (Index k = 0; k < count; ++k) rows[k] = b[first + k];
    for_vectors<T>({0, columns}, [&](Index n, auto lanes) FASTRNN_LAMBDA {
      T* to = buffer + (n / kPanel<T> * depth + first) * kPanel<T> + n % kPanel<T>;
      for (Index k = 0; k < count; ++k) {
        Whole<T>{}.store(to + k * kPanel<T>, lanes.load(rows[k] + n));
      }
    });
  }
  return pair_up(packed(buffer, depth, columns), bfloat16);
}

// Packs B from its columns, which are the rows of `bt`, by blocks of four by four.
template <class T, class From>
Operand<T> pack_transposed(const typename From::Value* bt, Index depth, Index columns, T* buffer,
                           bool bfloat16) {
  using Four = Vector<T, 4>;
  constexpr Whole<T, 4> four;
  const auto load = [&](auto* from) FASTRNN_LAMBDA { return From::template load<4>(four, from); };
  constexpr Index panel = kPanel<T>;
  for (Index n = 0; n < round_up(columns, kLanes<T>); n += 4) {
    T* to = buffer + n / panel * depth * panel + n % panel;
    const typename From::Value*
        from[4];  // columns past the end repeat the last, and nothing is made of them
    for (int i = 0; i < 4; ++i) from[i] = bt + min(n + i, columns - 1) * depth;
    Index k = 0;
    for (; k + 4 <= depth; k += 4, to += 4 * panel) {
      const Four a = load(from[0] + k), b = load(from[1] + k);
      const Four c = load(from[2] + k), d = load(from[3] + k);
      const Four ab0 = shuffle<0, 4, 1, 5, T>(a, b), ab1 = shuffle<2, 6, 3, 7, T>(a, b);
      const Four cd0 = shuffle<0, 4, 1, 5, T>(c, d), cd1 = shuffle<2, 6, 3, 7, T>(c, d);
      four.store(to, shuffle<0, 1, 4, 5, T>(ab0, cd0));
      four.store(to + panel, shuffle<2, 3, 6, 7, T>(ab0, cd0));
      four.store(to + 2 * panel, shuffle<0, 1, 4, 5, T>(ab1, cd1));
      four.store(to + 3 * panel, shuffle<2, 3, 6, 7, T>(ab1, cd1));
    }
    for (; k < depth; ++k, to += panel) {
      four.store(to, Four{From::value(from[0] + k), From::value(from[1] + k),
                          From::value(from[2] + k), From::value(from[3] + k)});
    }
  }
  return pair_up(packed(buffer, depth, columns), bfloat16);
}

// Weights for x W^T, where W is (blocks * block, depth), and will meet `uses` rows in all.
// Packing pays once it costs less than the sums across lanes that reading W where it lies needs.
template <class T>
struct TransposedWeights {
  Index depth, block, uses;
  bool bfloat16;
  Storage storage = {};

  bool packs() const { return !storage.frozen() && uses > max(2, depth / (2 * kLanes<T>)); }
  Index buffer_size(Index columns) const { return packs() ? packed_size<T>(depth, columns) : 0; }

  // Frozen blocks are padded to whole panels, so `columns` may span several only if that adds none.
  Operand<T> prepare(const void* weights, Range columns, T* buffer) const {
    if (storage.frozen()) {
      const Index words = storage.words(depth);
      const Index stride = (words + 2 * (storage.format == kFrozenInt8)) * kFrozenPanel;
      const Index first = columns.begin / block * ceil_div(block, kFrozenPanel) +
                          columns.begin % block / kFrozenPanel;
      const T* panels = static_cast<const T*>(weights) + first * stride;
      return {panels, words, columns.size(), kFrozenPanel, stride, false, 0, storage};
    }
    Operand<T> b;
    with_source<T>(storage.format, [&](auto source) {
      using From = decltype(source);
      const auto* first = static_cast<const typename From::Value*>(weights) + columns.begin * depth;
      const T* data = reinterpret_cast<const T*>(first);
      b = packs() ? pack_transposed<T, From>(first, depth, columns.size(), buffer, bfloat16)
                  : Operand<T>{data, depth, columns.size(), depth, 0, true, 0, storage};
    });
    return b;
  }
};

// Weights for g W, where W is (depth, size) and dense.
template <class T>
struct PlainWeights {
  Index depth, size, uses;
  bool bfloat16;

  bool packs() const { return uses > kTileRows || size % kLanes<T> != 0; }
  Index buffer_size(Index columns) const { return packs() ? packed_size<T>(depth, columns) : 0; }

  Operand<T> prepare(const void* weights, Range columns, T* buffer) const {
    const Rows<const T> rows{static_cast<const T*>(weights) + columns.begin, size};
    return packs() ? pack(rows, depth, columns.size(), buffer, bfloat16)
                   : in_place(rows, depth, columns.size());
  }
};

}  // namespace
}  // namespace fastrnn::cpu
