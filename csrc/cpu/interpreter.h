// Runs a user's cell on a row. Each instruction is a loop over a strip that stays in the first
// cache.
#pragma once

#include "cpu/arena.h"
#include "cpu/functions.h"
#include "cpu/pointwise.h"

namespace fastrnn::cpu {
namespace {

template <class T>
class Interpreter {
 public:
  void carve(const Program* given, Arena& own) {
    if (!(program = given)) return;
    strips = own.take<T>(program->strips * kStrip);
    code = own.take<Placed>(program->bounds[kSections]);
  }

  // In x, r and c the blocks lie `gate_stride` apart, and elsewhere `hidden`.
  void start(Index hidden, Index gate_stride, const void* given_vectors, T* given_sums) {
    if (!program) return;
    vectors = static_cast<const T*>(given_vectors), vector_sums = given_sums;
    states = 1 + program->extra_states, c_stride = gate_stride;
    const auto* constants = reinterpret_cast<const double*>(program + 1);
    for (Index i = 0; i < program->constants; ++i) {
      T* to = strip(2 * states + i);
      for (Index n = 0; n < kStrip; n += kLanes<T>)
        Whole<T>{}.store(to + n, splat<T>(constants[i]));
    }
    const auto* given = reinterpret_cast<const Instruction*>(constants + program->constants);
    for (Index i = 0; i < program->bounds[kSections]; ++i) {
      code[i].operation = given[i].operation;
      for (int j = 0; j < 4; ++j) {
        const auto [bank, block] = given[i].operands[j];
        const bool gate = bank == kX || bank == kR || bank == kC;
        code[i].bank[j] = bank;
        code[i].offset[j] = block * (bank == kStrips ? kStrip : gate ? gate_stride : hidden);
      }
    }
  }

  // Writes keep, the new c and the new h.
  void step(const ForwardRow<T>& row, Range units) const {
    for (Index i = units.begin; i < units.end; i += kStrip) {
      const Index size = min(kStrip, units.end - i);
      prefetch(at(row.next_keep, i), row.hidden, size);
      if (row.next_out) fetch(row.next_out + i, size);
      const T* banks[kBanks] = {strips,       row.x + i,      at(row.r, i), at(row.h, i),
                                at(row.c, i), at(vectors, i), row.keep + i};
      run(kForward, banks, size);
      T *to = row.new_h + i, *also = (row.also_new_h ? row.also_new_h : row.new_h) + i;
      for_vectors<T>({0, size}, [=, h = strips](Index n, auto lanes) FASTRNN_LAMBDA {
        const V value = lanes.load(h + n);
        lanes.store(to + n, value), lanes.store(also + n, value);
      });
      for (Index k = 1; k < states; ++k) {
        T* c = row.c + (k - 1) * c_stride + i;
        const T* fresh = strip(k);
        const Zone<T> zone = row.c_zone.from((k - 1) * row.hidden + i);
        for_vectors<T>({0, size}, [=](Index n, auto lanes) FASTRNN_LAMBDA {
          const V value = lanes.load(fresh + n);
          lanes.store(c + n, zone.on() ? zone.mix(lanes, n, lanes.load(c + n), value) : value);
        });
      }
    }
  }

  // As Pointwise::grad. It also adds to the vectors' sums.
  void grad(const BackwardRow<T>& row, Range units) const {
    for (Index i = units.begin; i < units.end; i += kStrip) {
      const Range all{0, min(kStrip, units.end - i)};
      prefetch(at(row.next_keep, i), row.hidden, all.end);
      if (row.next_d_out) fetch(row.next_d_out + i, all.end);
      row.d_new_h ? copy<T>(strip(states), row.d_new_h + i, all)
                  : add_rows(strip(states), row.dh + i, at(row.d_out, i), all);
      for (Index k = 1; k < states; ++k) {
        const Index first = (k - 1) * row.hidden + i;
        T *dc = row.dc + (k - 1) * c_stride + i, *seed = strip(states + k);
        add_rows(seed, dc, at(row.d_cell, first), all);
        if (!row.c_zone.on()) continue;
        for_vectors<T>(all, [=, zone = row.c_zone.from(first)](Index n, auto lanes) FASTRNN_LAMBDA {
          const V whole = lanes.load(seed + n), kept = zone.load(lanes, n) * whole;
          lanes.store(dc + n, kept), lanes.store(seed + n, whole - kept);
        });
      }
      // A cell whose dr is its dx has no instructions for that.
      const T* banks[kBanks] = {strips,        nullptr,           nullptr,      at(row.h, i),
                                nullptr,       at(vectors, i),    row.keep + i, row.dx + i,
                                at(row.dr, i), at(vector_sums, i)};
      run(kBackward, banks, all.end);
      for (Index g = 0; program->additive && row.dr && g < program->gates; ++g) {
        copy<T>(row.dr + g * row.hidden + i, row.dx + g * row.hidden + i, all);
      }
      if (row.h) add_rows(row.dh + i, strips, row.d_new_h ? row.dh + i : nullptr, all);
      for (Index k = 1; k < states; ++k) {
        T* dc = row.dc + (k - 1) * c_stride + i;
        add_rows(dc, strip(k), row.c_zone.on() ? dc : nullptr, all);
      }
      if (row.output) run(kOutput, banks, all.end), copy<T>(row.output + i, strips, all);
    }
  }

 private:
  using V = Vector<T>;
  using F = Functions<T>;
  static constexpr Index kStrip = 512 / sizeof(T);

  struct Placed {
    Operation operation;
    uint16_t bank[4];
    Index offset[4];
  };

  const Program* program = nullptr;
  T *strips, *vector_sums;
  const T* vectors;
  Placed* code;
  Index states, c_stride;

  T* strip(Index index) const { return strips + index * kStrip; }
  static FASTRNN_INLINE const T* at(const T* row, Index i) { return row ? row + i : nullptr; }

  static FASTRNN_INLINE void fetch(const T* from, Index size) {
    for (Index n = 0; n < size; n += kLine<T>) __builtin_prefetch(from + n);
  }

  // The previous h lies just past the keeps.
  FASTRNN_INLINE void prefetch(const T* keep, Index stride, Index size) const {
    for (Index k = 0; keep && k <= program->keeps; ++k) fetch(keep + k * stride, size);
  }

  // `b` may be null.
  static FASTRNN_INLINE void add_rows(T* to, const T* a, const T* b, Range range) {
    for_vectors<T>(range, [=](Index n, auto lanes) FASTRNN_LAMBDA {
      lanes.store(to + n, b ? lanes.load(a + n) + lanes.load(b + n) : lanes.load(a + n));
    });
  }

  // Calls each(function) with the operation's function of three vectors.
  template <class Each>
  static FASTRNN_INLINE void with_function(Operation operation, Each each) {
#define FASTRNN_CASE(name, value)                                                    \
  case Operation::name:                                                              \
    return each([]([[maybe_unused]] V a, [[maybe_unused]] V b, [[maybe_unused]] V c) \
                    FASTRNN_LAMBDA -> V { return value; })
    switch (operation) {
      FASTRNN_CASE(copy, a);
      FASTRNN_CASE(neg, -a);
      FASTRNN_CASE(abs, F::abs(a));
      FASTRNN_CASE(floor, F::floor(a));
      FASTRNN_CASE(sqrt, F::sqrt(a));
      FASTRNN_CASE(exp, F::exp(a));
      FASTRNN_CASE(log, F::log(a));
      FASTRNN_CASE(sin, F::template sin<false>(a));
      FASTRNN_CASE(cos, F::template sin<true>(a));
      FASTRNN_CASE(erf, F::erf(a));
      FASTRNN_CASE(sigmoid, F::sigmoid(a));
      FASTRNN_CASE(tanh, F::tanh(a));
      FASTRNN_CASE(add, a + b);
      FASTRNN_CASE(sub, a - b);
      FASTRNN_CASE(mul, a * b);
      FASTRNN_CASE(div, a / b);
      FASTRNN_CASE(maximum, a != a ? a : a > b ? a : b);
      FASTRNN_CASE(minimum, a != a ? a : a < b ? a : b);
      FASTRNN_CASE(lt, a < b ? splat<T>(1) : V{});
      FASTRNN_CASE(le, a <= b ? splat<T>(1) : V{});
      FASTRNN_CASE(eq, a == b ? splat<T>(1) : V{});
      FASTRNN_CASE(where, a != 0 ? b : c);
      FASTRNN_CASE(add_sigmoid, F::sigmoid(a + b));
      FASTRNN_CASE(add_tanh, F::tanh(a + b));
      FASTRNN_CASE(mul_add, c + a * b);
      FASTRNN_CASE(mul_sub, c - a * b);
      FASTRNN_CASE(mul_mul, c * (a * b));
    }
#undef FASTRNN_CASE
    __builtin_unreachable();
  }

  // `Blocks` says that the size is a multiple of four vectors, which then go through together.
  template <bool Blocks>
  __attribute__((noinline)) void execute(Section section, const T* const* banks, Index size) const {
    const Placed* end = code + program->bounds[section + 1];
    for (const Placed* next = code + program->bounds[section]; next != end; ++next) {
      const auto place = [=](int j)
                             FASTRNN_LAMBDA { return banks[next->bank[j]] + next->offset[j]; };
      with_function(next->operation, [&](auto function) FASTRNN_LAMBDA {
        T* to = const_cast<T*>(place(0));
        const T *a = place(1), *b = place(2), *c = place(3);
        const auto value = [=](Index n, auto lanes) FASTRNN_LAMBDA {
          return function(lanes.load(a + n), lanes.load(b + n), lanes.load(c + n));
        };
        if constexpr (Blocks) {
          constexpr Whole<T> whole;
          Index n = 0;
          do {
            V values[4];
#pragma GCC unroll 4
            for (int j = 0; j < 4; ++j) values[j] = value(n + j * kLanes<T>, whole);
#pragma GCC unroll 4
            for (int j = 0; j < 4; ++j) whole.store(to + n + j * kLanes<T>, values[j]);
          } while ((n += 4 * kLanes<T>) < size);
        } else {
          for_vectors<T>({0, size}, [=](Index n, auto lanes)
                                        FASTRNN_LAMBDA { lanes.store(to + n, value(n, lanes)); });
        }
      });
    }
  }

  FASTRNN_INLINE void run(Section section, const T* const* banks, Index size) const {
    if constexpr (sizeof(T) == 4) {
      if (size % (4 * kLanes<T>) == 0) return execute<true>(section, banks, size);
    }
    execute<false>(section, banks, size);
  }
};

}  // namespace
}  // namespace fastrnn::cpu
