// Where a sequence's steps lie, and the way from a cell's index to its arithmetic.
#pragma once

#include <algorithm>

#include "cells/generated.h"
#include "cuda/jobs.h"
#include "cuda/values.h"

namespace fastrnn::cuda {

// One kernel serves all cells through a branch that every thread takes alike: a kernel for each
// would repeat the products, which are most of the code and of the time to compile it.
template <class List>
struct Dispatch;

template <class... Cell>
struct Dispatch<cells::List<Cell...>> {
  static constexpr int gates = std::max({Cell::gates...}), keeps = std::max({Cell::keeps...});

  template <class Visit>
  static FASTRNN_INLINE void with(int index, Visit visit) {
    (void)((index-- == 0 && (visit(Cell{}), true)) || ...);
  }
};

using Cells = Dispatch<cells::All>;

// What a fused time loop knows when it is compiled. This one asks for everything as it runs.
struct AnyForm {
  static constexpr bool kOptions = true;

  static FASTRNN_INLINE int gates(const Layer& layer) { return layer.gates; }
  static FASTRNN_INLINE int keeps(const Layer& layer) { return layer.keeps; }
  static FASTRNN_INLINE bool additive(const ScanBackward& job) {
    return job.d_recurrent == job.d_projected;
  }
  template <class Visit>
  static FASTRNN_INLINE void with(const Layer& layer, Visit visit) {
    Cells::with(layer.cell, [&](auto cell) {
      if constexpr (decltype(cell)::direct_gates == decltype(cell)::gates) visit(cell);
    });
  }
};

// One cell, without options. Small layers are bound by the number of instructions in a step.
template <class Cell>
struct PlainForm {
  static constexpr bool kOptions = false;

  static FASTRNN_INLINE int gates(const Layer&) { return Cell::gates; }
  static FASTRNN_INLINE int keeps(const Layer&) { return Cell::keeps; }
  static FASTRNN_INLINE bool additive(const ScanBackward&) { return Cell::additive; }
  template <class Visit>
  static FASTRNN_INLINE void with(const Layer&, Visit visit) {
    visit(Cell{});
  }
};

// A row of a matrix. There are fewer than 2^32, so its 64-bit offset takes one instruction.
struct Row {
  uint32_t index;
  FASTRNN_INLINE int64_t operator*(uint32_t size) const { return uint64_t(index) * size; }
};

// One sequence in one direction. Step s counts from where that direction starts, so the real
// steps are always [0, length) and the padding comes last.
struct Sequence {
  const Layer& layer;
  int direction, index;
  int length = 0;
  float poison = 0;

  FASTRNN_INLINE Sequence(const Layer& of, int way, int sequence, bool exists = true)
      : layer(of), direction(way), index(sequence) {
    if (!exists) return;
    const Length found = length_of(layer.lengths, index, layer.steps);
    length = found.steps, poison = found.poison;
  }

  FASTRNN_INLINE bool runs(int s) const { return unsigned(s) < unsigned(length); }

  FASTRNN_INLINE int row(int s) const {
    const int t = direction && s < length ? length - 1 - s : s;
    return (layer.offsets ? int(layer.offsets[t]) : t * int(layer.batch)) + index;
  }

  // That of sequence 0, if the step runs. Packed input takes a load, so time loops ask early.
  FASTRNN_INLINE int start(int s) const {
    const int t = direction ? length - 1 - s : s;
    return layer.offsets && runs(s) ? *reinterpret_cast<const int*>(layer.offsets + t)
                                    : t * int(layer.batch);
  }

  // Steps [length, padded()) have rows that must be filled.
  FASTRNN_INLINE int padded() const { return layer.offsets ? 0 : int(layer.steps); }

  // Nonzero if the state is zeroed before step s.
  FASTRNN_INLINE uint8_t cut(int s) const {
    return layer.resets && s < length && s >= direction ? layer.resets[row(s - direction)] : 0;
  }

  // Indices in (directions, batch), (rows, directions) and (directions, rows).
  FASTRNN_INLINE Row state() const { return {direction * uint32_t(layer.batch) + afresh(index)}; }
  FASTRNN_INLINE Row by_row(int at) const { return {at * uint32_t(layer.directions) + direction}; }
  FASTRNN_INLINE Row by_direction(int at) const { return {direction * uint32_t(layer.rows) + at}; }

  // The start of a row's zone mask: h's units, then c's.
  FASTRNN_INLINE int64_t zones(int at) const {
    return by_direction(at) * (layer.width + layer.cell_state * layer.hidden);
  }
};

// An element of a bias or a gain; zero if it is absent.
template <class T>
FASTRNN_INLINE float parameter(const Layer& layer, const void* vector, int64_t i) {
  return layer.wide_vectors ? get<float>(vector, i) : get<T>(vector, i);
}

// Zoneout: how much of its old value a unit keeps, and its value then.
FASTRNN_INLINE float old_share(const Layer& layer, uint8_t masked) {
  return layer.zone_mask ? float(masked != 0) : layer.zoneout;
}
FASTRNN_INLINE float zone(float share, float old, float fresh) {
  return share == 0 ? fresh : share * old + (1 - share) * fresh;
}

}  // namespace fastrnn::cuda
