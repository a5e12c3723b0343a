// The one matrix product of the CPU kernels: C = A B + start, on a single thread.
#pragma once

#include "cpu/tiles.h"

namespace fastrnn::cpu {
namespace {

constexpr Index kDepthBlock = 512;  // a tile's rows of A, this deep, stay in the first-level cache

template <class T>
struct Product {
  Index rows;
  Rows<const T> a;
  Operand<T> b;
  Rows<T> c;
  Rows<const T> start = {};  // C itself, a bias at stride 0, or nothing
  Index a_step = 1;          // from one k to the next in a row of A
  bool backwards = false;    // take B's columns from the end, which may still be in the cache

  bool has_start() const { return start.data || start.list; }
};

// Copies a strip of a transposed A into `to`, eight values for each k, and points the strip there.
template <class T>
void gather(Strip<T>& s, Index step, T* to) {
  constexpr Whole<T, 8> eight;
  const T* from = s.a[0];
  const Index depth = s.depth;
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k) eight.store(to + 8 * k, eight.load(from + k * step));
  for (Index i = 0; i < kTileRows; ++i) s.a[i] = to + i;
  s.a_step = 8;
}

// The same as bfloat16 pairs, for any A. The first `partnered` values of k have a partner.
template <class T>
void gather_pairs(Strip<T>& s, Index rows, Index step, Index half, Index partnered, T* to) {
  if (step != 1) {
    constexpr Whole<T, 8> eight;
    const T* from = s.a[0];
    for (Index k = 0, depth = s.depth; k < depth; ++k, from += step) {
      const Vector<T, 8> partner = k < partnered ? eight.load(from + half * step) : Vector<T, 8>{};
      eight.store(to + 8 * k, pair<8>(eight.load(from), partner));
    }
    for (Index i = 0; i < kTileRows; ++i) s.a[i] = to + i;
    s.a_step = 8;
    return;
  }
  for (Index i = 0; i < rows; ++i, to += kDepthBlock + kLine<T>) {
    const T* from = s.a[i];
    for_vectors<T>({0, partnered}, [=](Index k, auto lanes) FASTRNN_LAMBDA {
      lanes.store(to + k, pair<kLanes<T>>(lanes.load(from + k), lanes.load(from + half + k)));
    });
    for_vectors<T>({partnered, s.depth}, [=](Index k, auto lanes) FASTRNN_LAMBDA {
      lanes.store(to + k, pair<kLanes<T>>(lanes.load(from + k), Vector<T>{}));
    });
    s.a[i] = to;
  }
}

// Runs one block of B against all rows of A, in strips of nearly equal height. Each strip fetches
// a share of the `next` block, which would otherwise arrive while its first strip waits.
template <class Format, class T>
void block(const Product<T>& p, Range depth, Range columns, const T* next = nullptr) {
  const Operand<T>& b = p.b;
  const Index strips = ceil_div(p.rows, b.transposed ? 3 : Format::kRows);
  const Index height = p.rows / strips, taller = p.rows % strips;
  const Rows<const T> start = depth.begin ? p.c : p.start;
  // Where A is transposed, a strip takes a line of the cache for each k, unless it is gathered.
  const bool gathers =
      p.a_step != 1 && depth.size() <= kDepthBlock && columns.size() > 4 * kPanel<T>;
  alignas(kLineBytes) T gathered[8 * kDepthBlock];
  Strip<T> s;
  s.b = b.data + depth.begin * b.stride;
  s.depth = depth.size(), s.a_step = p.a_step;
  s.b_stride = b.stride, s.panel_stride = b.panel_stride;
  s.ahead = reinterpret_cast<Index>(next ? next : s.b);
  s.ahead_step = s.ahead_panel = 0;
  if (next) {
    s.ahead_step = ceil_div(kPanel<T> * sizeof(T), strips);
    s.ahead_panel = kPanel<T> / Format::kColumns * b.panel_stride * sizeof(T);
    s.ahead -= columns.begin / kPanel<T> * s.ahead_panel;
  }
  for (Index index = 0, row = 0; index < strips; ++index) {
    const Index count = height + (index < taller);
    for (Index i = 0; i < count; ++i, ++row) {
      s.a[i] = p.a[row] + depth.begin * p.a_step;
      s.c[i] = p.c[row];
      s.start[i] = depth.begin || p.has_start() ? start[row] : nullptr;
    }
    if constexpr (Format::kFrozen) {
      run_strip<Format>(count, s, columns);
    } else if (b.transposed) {
      with_source<T>(b.storage.format,
                     [&](auto from) { run_dot_strip<decltype(from)>(count, s, columns); });
    } else if (!b.paired_depth) {
      if (gathers) gather(s, p.a_step, gathered);
      run_strip<Format>(count, s, columns);
    } else if constexpr (kCanPair<T>) {
      const Index partnered = min(depth.end, b.paired_depth - b.depth) - depth.begin;
      gather_pairs(s, count, p.a_step, b.depth, partnered, gathered);
      run_strip<Pairs<false, true>>(count, s, columns);
    }
    s.ahead += s.ahead_step * s.depth;
  }
}

// Calls visit(part, next) for the columns, `width` at a time. The last part has no next one.
template <class T, class Visit>
FASTRNN_INLINE void each_part(const Product<T>& p, Index width, Visit visit) {
  const Index parts = ceil_div(p.b.columns, width);
  for (Index i = 0; i < parts; ++i) {
    const Index n = (p.backwards ? parts - 1 - i : i) * width;
    visit(Range{n, min(n + width, p.b.columns)}, i + 1 == parts ? -1
                                                 : p.backwards  ? n - width
                                                                : n + width);
  }
}

// A must have been encoded for B. A part of B, with its whole depth, stays near the first cache.
template <class Format>
void multiply_frozen(const Product<float>& p) {
  const Operand<float>& b = p.b;
  const bool once = p.rows <= Format::kRows,
             fetches = !once && b.depth * b.columns * 16 > l2_bytes();
  const Index fitting = (8 << 10) / b.depth, grain = once ? 128 : max(kPanel<float>, kFrozenPanel);
  const Index width = once && !p.backwards ? b.columns : max(fitting / grain, 1) * grain;
  each_part(p, width, [&](Range part, Index next) {
    const float* ahead =
        fetches && next >= 0 ? b.data + next / kFrozenPanel * b.panel_stride : nullptr;
    block<Format>(p, {0, b.depth}, part, ahead);
  });
}

// An element's sum runs in an order that depends on B's depth and form, and on nothing else.
template <class T>
__attribute__((noinline)) void multiply(const Product<T>& p) {
  const Index depth = p.b.depth, columns = p.b.columns;
  if (!p.rows || !columns) return;
  if constexpr (sizeof(T) == 4) {
    if (p.b.storage.frozen()) {
      return p.b.storage.with([&](auto format) { multiply_frozen<decltype(format)>(p); });
    }
  }
  if (p.b.transposed || !depth) {
    const Index fitting = round_up(max(1, (16 << 10) / max(depth * sizeof(T), 1)), 4);
    const Index width = p.rows > 3 ? fitting : p.backwards ? 4 * fitting : columns;
    return each_part(p, depth ? width : columns,
                     [&](Range part, Index) { block<Plain<T>>(p, {0, depth}, part); });
  }
  const Index deep = ceil_div(depth, ceil_div(depth, kDepthBlock / (p.b.paired_depth ? 2 : 1)));
  if (p.rows <= kTileRows) {  // B is read once
    return each_part(p, p.backwards ? 128 : columns, [&](Range part, Index) {
      for (Index k = 0; k < depth; k += deep) block<Plain<T>>(p, {k, min(k + deep, depth)}, part);
    });
  }
  // A block of B and the next take half of the second-level cache. A gradient's B is not fetched.
  const Index room = l2_bytes() / sizeof(T);
  const Index width = round_up(room / (p.a_step == 1 ? 4 : 2) / deep, kPanel<T>);
  const bool fetches = depth * columns > room && p.b.stride == kPanel<T> && p.a_step == 1;
  for (Index n = 0; n < columns; n += width) {
    for (Index k = 0; k < depth; k += deep) {
      const Index next_k = k + deep < depth ? k + deep : 0, next_n = next_k ? n : n + width;
      const T* next = p.b.data + next_n / kPanel<T> * p.b.panel_stride + next_k * kPanel<T>;
      block<Plain<T>>(p, {k, min(k + deep, depth)}, {n, min(n + width, columns)},
                      fetches && next_n < columns ? next : nullptr);
    }
  }
}

// C (+)= G^T B for the given columns of G, which become rows of C: a weight's gradient.
template <class T>
void multiply_transposed(Rows<const T> g, Range columns, const Operand<T>& b, Rows<T> c,
                         bool accumulate) {
  const Rows<T> rows = c.from(columns.begin);
  const Rows<const T> a{g[0] + columns.begin, 1};
  multiply<T>({columns.size(), a, b, rows, accumulate ? rows : Rows<T>{}, g.stride});
}

}  // namespace
}  // namespace fastrnn::cpu
