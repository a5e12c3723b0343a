// The innermost loops of the matrix product: a few rows of C at a time, held in registers.
#pragma once

#include "cpu/packing.h"

namespace fastrnn::cpu {
namespace {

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
template <int RowCount, int Vectors, class Format, class T, class Lanes>
FASTRNN_INLINE void tile(const Strip<T>& s, Index column, Lanes last) {
  constexpr Whole<T> whole;
  const Index a_step = Format::kFrozen ? 1 : s.a_step,
              b_stride = Format::kFrozen ? kFrozenPanel : s.b_stride, panel_stride = s.panel_stride;
  const T* a[RowCount];
  typename Format::Sum sums[RowCount][Vectors];
#pragma GCC unroll 8
  for (int i = 0; i < RowCount; ++i) {
    a[i] = s.a[i];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      sums[i][v] = typename Format::Sum{};
      if (v * kVectorBytes % kLineBytes == 0) __builtin_prefetch(s.c[i] + column + v * kLanes<T>);
    }
  }
  constexpr Index panel = Format::kColumns;
  const auto place = [=](int v) FASTRNN_LAMBDA {
    return v * kLanes<T> / panel * panel_stride + v * kLanes<T> % panel;
  };
  const T* b = s.b + column / panel * panel_stride + column % panel;
  Index ahead = s.ahead + column / kPanel<T> * s.ahead_panel;
  const Index ahead_step = s.ahead_step;
#pragma GCC unroll 2
  for (Index k = 0, end = s.depth * a_step; k != end; k += a_step, b += b_stride) {
    if constexpr (RowCount >= 5 - Format::kFrozen) {
      __builtin_prefetch(reinterpret_cast<void*>(ahead), 0, 2);
      if (RowCount == 4) __builtin_prefetch(reinterpret_cast<void*>(ahead + ahead_step / 2), 0, 2);
      ahead += ahead_step;
    }
    typename Format::Row row[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      row[v] = Format::unpack(whole.load(b + place(v)));
    }
#pragma GCC unroll 8
    for (int i = 0; i < RowCount; ++i) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        Format::add(sums[i][v], a[i] + k, end, row[v]);
      }
    }
  }
  const auto finish_row = [&](int i, const auto& row, auto start) FASTRNN_LAMBDA {
    const T *from = s.a[i], *first = s.start[i];
    T* to = s.c[i];
    const auto finish = [&](int v, auto lanes) FASTRNN_LAMBDA {
      const Index n = column + v * kLanes<T>;
      Vector<T> sum = Format::result(row[v], from, b + place(v));
      if (start) sum += lanes.load(first + n);
      lanes.store(to + n, sum);
    };
#pragma GCC unroll 8
    for (int v = 0; v < Vectors - 1; ++v) finish(v, whole);
    finish(Vectors - 1, last);
  };
  if constexpr (!std::is_same_v<typename Format::Sum, Vector<T>>) {
    // Scaling takes registers too. Seeing that, GCC would keep the sums in memory all along.
    typename Format::Sum done[RowCount][Vectors];
#pragma GCC unroll 32
    for (int i = 0; i < RowCount * Vectors; ++i) {
      done[i / Vectors][i % Vectors] = sums[i / Vectors][i % Vectors];
    }
#pragma GCC unroll 1
    for (int i = 0; i < RowCount; ++i) finish_row(i, done[i], s.start[0]);
  } else {
    const auto each = [&](auto start) FASTRNN_LAMBDA {
#pragma GCC unroll 8
      for (int i = 0; i < RowCount; ++i) finish_row(i, sums[i], start);
    };
    s.start[0] ? each(std::true_type{}) : each(std::false_type{});
  }
}

// The columns that are left after the last whole panel.
template <int RowCount, int Vectors, class Format, class T>
FASTRNN_INLINE void last_tile(const Strip<T>& s, Range columns) {
  const Index lanes = columns.size() - (Vectors - 1) * kLanes<T>;
  if (lanes > 0) return tile<RowCount, Vectors, Format>(s, columns.begin, Part<T>{lanes});
  if constexpr (Vectors > 1) last_tile<RowCount, Vectors - 1, Format>(s, columns);
}

template <int RowCount, class Format, class T>
__attribute__((noinline)) void strip(const Strip<T>& s, Range columns) {
  // Few rows take several panels at once, or the sums would wait on each other.
  constexpr int wide = Format::kRows < kTileRows ? (RowCount == 1 ? 4 : kPanelVectors)
                       : RowCount == 1           ? 8
                       : RowCount <= 3           ? 2 * kPanelVectors
                                                 : kPanelVectors;
  Index n = columns.begin;
  if constexpr (wide > kPanelVectors) {
    for (; n + wide * kLanes<T> <= columns.end; n += wide * kLanes<T>) {
      tile<RowCount, wide, Format>(s, n, Whole<T>{});
    }
  }
  for (; n + kPanel<T> <= columns.end; n += kPanel<T>) {
    tile<RowCount, kPanelVectors, Format>(s, n, Whole<T>{});
  }
  last_tile<RowCount, kPanelVectors, Format>(s, {n, columns.end});
}

// Dot products of RowCount rows of A with four rows of a transposed B at a time.
template <int RowCount, class From, class T>
__attribute__((noinline)) void dot_strip(const Strip<T>& s, Range columns) {
  const auto* matrix = reinterpret_cast<const typename From::Value*>(s.b);
  for (Index n = columns.begin; n < columns.end; n += 4) {
    const typename From::Value* b[4];
    Vector<T> sums[RowCount][4] = {};
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) b[j] = matrix + min(n + j, columns.end - 1) * s.b_stride;
    for_vectors<T>({0, s.depth}, [&](Index k, auto lanes) FASTRNN_LAMBDA {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const Vector<T> weights = From::load(lanes, b[j] + k);
        __builtin_prefetch(b[j] + k + 4 * s.b_stride);  // rows are too short for the hardware's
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

template <class Format, class T>
void run_strip(Index rows, const Strip<T>& s, Range columns) {
  constexpr int most = Format::kRows;
  static constexpr void (*kStrips[])(const Strip<T>&, Range) = {strip<1, Format, T>,
                                                                strip<2, Format, T>,
                                                                strip<3, Format, T>,
                                                                strip<4, Format, T>,
                                                                strip<min(5, most), Format, T>,
                                                                strip<most, Format, T>};
  kStrips[rows - 1](s, columns);
}

template <class From, class T>
void run_dot_strip(Index rows, const Strip<T>& s, Range columns) {
  (rows == 1   ? dot_strip<1, From, T>
   : rows == 2 ? dot_strip<2, From, T>
               : dot_strip<3, From, T>)(s, columns);
}

}  // namespace
}  // namespace fastrnn::cpu
