// The one matrix product of the CPU kernels: C = A B + start, on a single thread.
#pragma once

#include "cpu/packing.h"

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

  bool has_start() const { return start.data || start.list; }
};

// A few rows of the product, over part of the depth.
template <class T>
struct Strip {
  const T* a[kTileRows];
  const T* start[kTileRows];  // start[0] is null if there is none
  T* c[kTileRows];
  const T* b;
  Index depth, a_step, b_stride, panel_stride;
  // An address to prefetch, and its strides in bytes: for each k, and for each panel.
  Index ahead, ahead_step, ahead_panel;
};

// Holds RowCount x Vectors sums in registers. `last` covers the last vector's lanes.
template <int RowCount, int Vectors, class T, class Lanes>
FASTRNN_INLINE void tile(const Strip<T>& s, Index column, Lanes last) {
  constexpr Whole<T> whole;
  const Index a_step = s.a_step, b_stride = s.b_stride, panel_stride = s.panel_stride;
  const T* a[RowCount];
  Vector<T> sums[RowCount][Vectors];
#pragma GCC unroll 8
  for (int i = 0; i < RowCount; ++i) {
    a[i] = s.a[i];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      sums[i][v] = Vector<T>{};
      if (v * kVectorBytes % kLineBytes == 0) __builtin_prefetch(s.c[i] + column + v * kLanes<T>);
    }
  }
  const T* b = s.b + column / kPanel<T> * panel_stride;
  Index ahead = s.ahead + column / kPanel<T> * s.ahead_panel;
  const Index ahead_step = s.ahead_step;
#pragma GCC unroll 2
  for (Index k = 0, end = s.depth * a_step; k != end; k += a_step, b += b_stride) {
    if constexpr (RowCount >= 5) {
      __builtin_prefetch(reinterpret_cast<void*>(ahead), 0, 2);
      ahead += ahead_step;
    }
    Vector<T> row[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      row[v] = whole.load(b + v / kPanelVectors * panel_stride + v % kPanelVectors * kLanes<T>);
    }
#pragma GCC unroll 8
    for (int i = 0; i < RowCount; ++i) {
      const Vector<T> factor = splat(a[i][k]);
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) sums[i][v] += factor * row[v];
    }
  }
  const auto each = [&](auto visit) FASTRNN_LAMBDA {
#pragma GCC unroll 8
    for (int i = 0; i < RowCount; ++i) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors - 1; ++v) visit(i, column + v * kLanes<T>, sums[i][v], whole);
      visit(i, column + (Vectors - 1) * kLanes<T>, sums[i][Vectors - 1], last);
    }
  };
  if (s.start[0]) {
    each([&](int i, Index n, Vector<T>& sum, auto lanes)
             FASTRNN_LAMBDA { sum += lanes.load(s.start[i] + n); });
  }
  each([&](int i, Index n, Vector<T>& sum, auto lanes)
           FASTRNN_LAMBDA { lanes.store(s.c[i] + n, sum); });
}

// The columns that are left after the last whole panel.
template <int RowCount, int Vectors, class T>
FASTRNN_INLINE void last_tile(const Strip<T>& s, Range columns) {
  const Index lanes = columns.size() - (Vectors - 1) * kLanes<T>;
  if (lanes > 0) return tile<RowCount, Vectors>(s, columns.begin, Part<T>{lanes});
  if constexpr (Vectors > 1) last_tile<RowCount, Vectors - 1>(s, columns);
}

template <int RowCount, class T>
__attribute__((noinline)) void strip(const Strip<T>& s, Range columns) {
  // Few rows take several panels at once, or the sums would wait on each other.
  constexpr int wide = RowCount == 1 ? 8 : RowCount <= 3 ? 2 * kPanelVectors : kPanelVectors;
  Index n = columns.begin;
  if constexpr (wide > kPanelVectors) {
    for (; n + wide * kLanes<T> <= columns.end; n += wide * kLanes<T>) {
      tile<RowCount, wide>(s, n, Whole<T>{});
    }
  }
  for (; n + kPanel<T> <= columns.end; n += kPanel<T>) {
    tile<RowCount, kPanelVectors>(s, n, Whole<T>{});
  }
  last_tile<RowCount, kPanelVectors>(s, {n, columns.end});
}

// Dot products of RowCount rows of A with four rows of a transposed B at a time.
template <int RowCount, class T>
__attribute__((noinline)) void dot_strip(const Strip<T>& s, Range columns) {
  for (Index n = columns.begin; n < columns.end; n += 4) {
    const T* b[4];
    Vector<T> sums[RowCount][4] = {};
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) b[j] = s.b + min(n + j, columns.end - 1) * s.b_stride;
    for_vectors<T>({0, s.depth}, [&](Index k, auto lanes) FASTRNN_LAMBDA {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const Vector<T> weights = lanes.load(b[j] + k);
#pragma GCC unroll 4
        for (int i = 0; i < RowCount; ++i) sums[i][j] += lanes.load(s.a[i] + k) * weights;
      }
    });
#pragma GCC unroll 4
    for (int i = 0; i < RowCount; ++i) {
      const Vector<T, 4> totals = four_sums<T>(sums[i]);
      const T* start = s.start[0] ? s.start[i] + n : nullptr;
      constexpr Whole<T, 4> four;
      if (n + 4 <= columns.end) {
        four.store(s.c[i] + n, start ? totals + four.load(start) : totals);
      } else {
        for (int j = 0; n + j < columns.end; ++j)
          s.c[i][n + j] = totals[j] + (start ? start[j] : 0);
      }
    }
  }
}

// Runs one block of B against all rows of A, in strips of nearly equal height. Each strip fetches
// a share of the `next` block, which would otherwise arrive while its first strip waits.
template <class T>
void block(const Product<T>& p, Range depth, Range columns, const T* next = nullptr) {
  using Kernel = void (*)(const Strip<T>&, Range);
  static constexpr Kernel kStrips[] = {strip<1, T>, strip<2, T>, strip<3, T>,
                                       strip<4, T>, strip<5, T>, strip<6, T>};
  static constexpr Kernel kDotStrips[] = {dot_strip<1, T>, dot_strip<2, T>, dot_strip<3, T>};
  const Operand<T>& b = p.b;
  const Index strips = ceil_div(p.rows, b.transposed ? 3 : kTileRows);
  const Index height = p.rows / strips, taller = p.rows % strips;
  const Rows<const T> start = depth.begin ? p.c : p.start;
  // Where A is transposed, a strip takes a line of the cache for each k, unless it is gathered.
  const bool gathers =
      p.a_step != 1 && depth.size() <= kDepthBlock && columns.size() > 4 * kPanel<T>;
  alignas(kLineBytes) T gathered[8 * kDepthBlock];
  Strip<T> s;
  s.b = b.data + depth.begin * b.stride;
  s.depth = depth.size(), s.a_step = gathers ? 8 : p.a_step;
  s.b_stride = b.stride, s.panel_stride = b.panel_stride;
  s.ahead = reinterpret_cast<Index>(next ? next : s.b);
  s.ahead_step = s.ahead_panel = 0;
  if (next) {
    s.ahead_step = ceil_div(kPanel<T> * sizeof(T), strips);
    s.ahead_panel = b.panel_stride * sizeof(T);
    s.ahead -= columns.begin / kPanel<T> * s.ahead_panel;
  }
  for (Index index = 0, row = 0; index < strips; ++index) {
    const Index count = height + (index < taller);
    for (Index i = 0; i < count; ++i, ++row) {
      s.a[i] = p.a[row] + depth.begin * p.a_step;
      s.c[i] = p.c[row];
      s.start[i] = depth.begin || p.has_start() ? start[row] : nullptr;
    }
    if (gathers) {
      constexpr Whole<T, 8> eight;
      const T* from = s.a[0];
      const Index step = p.a_step, count = depth.size();
#pragma GCC unroll 4
      for (Index k = 0; k < count; ++k) eight.store(gathered + 8 * k, eight.load(from + k * step));
      for (Index i = 0; i < kTileRows; ++i) s.a[i] = gathered + i;
    }
    (b.transposed ? kDotStrips : kStrips)[count - 1](s, columns);
    s.ahead += s.ahead_step * s.depth;
  }
}

template <class T>
__attribute__((noinline)) void multiply(const Product<T>& p) {
  const Index depth = p.b.depth, columns = p.b.columns;
  if (!p.rows || !columns) return;
  const Index room = l2_bytes() / sizeof(T);
  if (p.rows <= (p.b.transposed ? 3 : kTileRows) || !depth) {  // B is read once
    return block(p, {0, depth}, {0, columns});
  }
  if (p.b.transposed) {
    const Index width = round_up(max(1, (16 << 10) / (depth * sizeof(T))), 4);
    for (Index n = 0; n < columns; n += width) {
      block(p, {0, depth}, {n, min(n + width, columns)});
    }
    return;
  }
  // A block of B and the next take half of the second-level cache. A gradient's B is not fetched.
  const Index deep = ceil_div(depth, ceil_div(depth, kDepthBlock));
  const Index width = round_up(room / (p.a_step == 1 ? 4 : 2) / deep, kPanel<T>);
  const bool fetches = depth * columns > room && p.b.stride == kPanel<T> && p.a_step == 1;
  for (Index n = 0; n < columns; n += width) {
    for (Index k = 0; k < depth; k += deep) {
      const Index next_k = k + deep < depth ? k + deep : 0, next_n = next_k ? n : n + width;
      const T* next = p.b.data + next_n / kPanel<T> * p.b.panel_stride + next_k * kPanel<T>;
      block(p, {k, min(k + deep, depth)}, {n, min(n + width, columns)},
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
