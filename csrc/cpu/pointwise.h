// A cell's arithmetic, over a range of one row's units. The time loops reach it through CellTable,
// so they are compiled once for all cells.
#pragma once

#include "cpu/activations.h"
#include "cpu/program.h"

namespace fastrnn::cpu {
namespace {

constexpr int kMostGates = 16;

// The share of a state's old value that zoneout keeps.
template <class T>
struct Zone {
  const uint8_t* flags;  // for each unit; if null, `rate` holds for all
  T rate;

  bool on() const { return flags || rate; }

  template <class Lanes>
  FASTRNN_INLINE Vector<T> load(Lanes lanes, Index i) const {
    return flags ? load_flags<T>(lanes, flags + i) : splat(rate);
  }

  template <class Lanes>
  FASTRNN_INLINE Vector<T> mix(Lanes lanes, Index i, Vector<T> old, Vector<T> fresh) const {
    const Vector<T> share = load(lanes, i);
    return share * old + (1 - share) * fresh;
  }

  Zone from(Index i) const { return {flags ? flags + i : nullptr, rate}; }
};

// One sequence at one step. Keeps lie `hidden` apart, and those of x, r and c `gate_stride`.
template <class T>
struct ForwardRow {
  Index hidden, gate_stride;
  const T *x, *r;
  const T* h;  // null if the cell's h is projected, in which case it does not look at it
  T *c, *keep, *u;
  const T *next_keep, *next_out;  // of a row that comes soon, to prefetch
  Zone<T> c_zone;
  T *new_h, *also_new_h;  // the second may be null
};

template <class T>
struct BackwardRow {
  Index hidden;
  const T *keep, *next_keep, *next_d_out, *h;
  const T* u;  // the link's result, or null if there is no link
  const T *d_new_h, *d_cell;
  const T* d_out;  // if d_new_h is null, that gradient is dh plus this, and dh starts anew
  Zone<T> c_zone;
  T *dh, *dc, *dx;
  T* dr;  // null if it is dx
  T* du;
  T *inner, *output;  // if not null, where to write these values, which weights' gradients need
};

template <class T, class Cell>
struct Pointwise {
  static_assert(Cell::gates <= kMostGates);
  using V = Vector<T>;

  template <class Lanes>
  static FASTRNN_INLINE V load_or_zero(Lanes lanes, const T* from, Index i) {
    return from ? lanes.load(from + i) : V{};
  }

  template <int Count, class Lanes>
  static FASTRNN_INLINE void load_all(Lanes lanes, const T* from, Index stride, V* to) {
#pragma GCC unroll 8
    for (int j = 0; j < Count; ++j) to[j] = lanes.load(from + j * stride);
  }

  template <int Count, class Lanes>
  static FASTRNN_INLINE void store_all(Lanes lanes, T* to, Index stride, const V* from) {
#pragma GCC unroll 8
    for (int j = 0; j < Count; ++j) lanes.store(to + j * stride, from[j]);
  }

  // Saved rows come from memory, in pieces too short for the hardware's prefetcher. The previous h
  // lies just past the keeps.
  static FASTRNN_INLINE void prefetch(const T* keep, Index stride) {
#pragma GCC unroll 8
    for (int j = 0; j <= Cell::keeps; ++j) __builtin_prefetch(keep + j * stride);
  }

  // Up to the link: writes keep, u and the new c.
  static void open(const ForwardRow<T>& given, Range units) {
    const ForwardRow<T> row = given;
    for_vectors<T>(units, [&](Index i, auto lanes) FASTRNN_LAMBDA {
      V x[Cell::gates], r[Cell::gates], keep[Cell::keeps];
      if (row.next_keep) prefetch(row.next_keep + i, row.hidden);
      load_all<Cell::gates>(lanes, row.x + i, row.gate_stride, x);
      load_all<Cell::direct_gates>(lanes, row.r + i, row.gate_stride, r);
      const V c = Cell::cell_state ? lanes.load(row.c + i) : V{};
      Cell::gate(x, r, c, keep);
      store_all<Cell::keeps>(lanes, row.keep + i, row.hidden, keep);
      V u = Cell::inner(keep, load_or_zero(lanes, row.h, i));
      lanes.store(row.u + i, u);
      if constexpr (Cell::cell_state) {
        if (row.c_zone.on()) u = row.c_zone.mix(lanes, i, c, u);
        lanes.store(row.c + i, u);
      }
    });
  }

  // After the link: writes the new h.
  static void close(const ForwardRow<T>& given, Range units) {
    const ForwardRow<T> row = given;
    for_vectors<T>(units, [&](Index i, auto lanes) FASTRNN_LAMBDA {
      V keep[Cell::keeps];
      load_all<Cell::keeps>(lanes, row.keep + i, row.hidden, keep);
      const V h = Cell::output(keep, lanes.load(row.u + i), load_or_zero(lanes, row.h, i));
      lanes.store(row.new_h + i, h);
      if (row.also_new_h) lanes.store(row.also_new_h + i, h);
    });
  }

  // Down to the link, where there is one: writes du, and dx of the gate that the link's GEMM makes.
  static void close_grad(const BackwardRow<T>& given, Range units) {
    const BackwardRow<T> row = given;
    for_vectors<T>(units, [&](Index i, auto lanes) FASTRNN_LAMBDA {
      V keep[Cell::keeps], dx[Cell::gates] = {}, dh{};
      load_all<Cell::keeps>(lanes, row.keep + i, row.hidden, keep);
      const V u = lanes.load(row.u + i), h = load_or_zero(lanes, row.h, i);
      lanes.store(row.du + i, Cell::output_grad(keep, u, h, lanes.load(row.d_new_h + i), dx, dh));
      if constexpr (Cell::direct_gates < Cell::gates) {
        lanes.store(row.dx + Cell::direct_gates * row.hidden + i, dx[Cell::direct_gates]);
      }
    });
  }

  // The whole cell, taking du from the link if there is one: writes dx, dr and dc, and adds to dh.
  static void grad(const BackwardRow<T>& given, Range units) {
    const BackwardRow<T> row = given;
    for_vectors<T>(units, [&](Index i, auto lanes) FASTRNN_LAMBDA {
      V keep[Cell::keeps], dx[Cell::gates], dr[Cell::gates], dh{}, dc{}, kept_dc{};
      if (row.next_keep) prefetch(row.next_keep + i, row.hidden);
      if (row.next_d_out) __builtin_prefetch(row.next_d_out + i);
      load_all<Cell::keeps>(lanes, row.keep + i, row.hidden, keep);
      const V h = load_or_zero(lanes, row.h, i), inner = Cell::inner(keep, h);
      const V u = row.u ? lanes.load(row.u + i) : inner;
      V d_new_h = row.h ? lanes.load(row.dh + i) : V{};
      if (row.d_new_h) {
        dh = d_new_h;
        d_new_h = lanes.load(row.d_new_h + i);
      } else {
        d_new_h += load_or_zero(lanes, row.d_out, i);
      }
      V du = Cell::output_grad(keep, u, h, d_new_h, dx, dh);
      if (row.u) du = lanes.load(row.du + i);
      if (row.inner) lanes.store(row.inner + i, inner);
      if constexpr (Cell::cell_state) {
        if (row.output) lanes.store(row.output + i, Cell::output(keep, u, h));
        const V d_cell = lanes.load(row.dc + i) + load_or_zero(lanes, row.d_cell, i);
        if (row.c_zone.on()) kept_dc = row.c_zone.load(lanes, i) * d_cell;
        du += d_cell - kept_dc;
      }
      Cell::inner_grad(keep, h, du, dx, dr, dh, dc);
      store_all<Cell::direct_gates>(lanes, row.dx + i, row.hidden, dx);
      if (row.dr) {
        store_all<Cell::direct_gates>(lanes, row.dr + i, row.hidden, Cell::additive ? dx : dr);
      }
      if constexpr (Cell::cell_state) lanes.store(row.dc + i, dc + kept_dc);
      if (row.h) lanes.store(row.dh + i, dh);
    });
  }
};

template <class T>
struct CellTable {
  Index gates, recurrent_gates, direct_gates, norm_split, keeps, extra_states, vectors;
  bool additive;
  const Program* program;  // of a user's cell, which has none of these functions
  void (*open)(const ForwardRow<T>&, Range);
  void (*close)(const ForwardRow<T>&, Range);
  void (*close_grad)(const BackwardRow<T>&, Range);
  void (*grad)(const BackwardRow<T>&, Range);

  static CellTable of(Index index) {
    CellTable table{};
    if (const Program* p = table.program = program_of(index)) {
      table.gates = p->gates, table.recurrent_gates = table.direct_gates = p->recurrent_gates;
      table.norm_split = max(p->gates, p->recurrent_gates), table.keeps = p->keeps;
      table.extra_states = p->extra_states, table.vectors = p->vectors;
      table.additive = p->additive;
    }
    cells::All::with(index, [&](auto cell) {
      using Cell = decltype(cell);
      using P = Pointwise<T, Cell>;
      table = {Cell::gates,
               Cell::gates,
               Cell::direct_gates,
               Cell::norm_split,
               Cell::keeps,
               Cell::cell_state,
               0,
               Cell::additive,
               nullptr,
               P::open,
               P::close,
               P::close_grad,
               P::grad};
    });
    return table;
  }
};

}  // namespace
}  // namespace fastrnn::cpu
