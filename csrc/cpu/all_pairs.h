// The Manhattan head for every pair of a row of x and a row of y.
//
// exp(-|x - y|) = min(e^x, e^y) min(e^-x, e^-y), so the forward pass takes each row's exponentials
// once for many pairs. Rows with values too large for that take the plain formula.
#pragma once

#include "cpu/activations.h"
#include "cpu/arena.h"

namespace fastrnn::cpu {
namespace {

template <class T>
class AllPairsKernel {
 public:
  static void run(const AllPairsForward& job) {
    const AllPairsKernel kernel(job);
    const Index row_bytes = 2 * kernel.padded * sizeof(T);
    const Index blocks = ceil_div(job.batch, max(l2_bytes() / 2 / row_bytes, kRows));
    const Index block = round_up(ceil_div(job.batch, blocks), kRows);
    Rows<T> scratch;
    const auto carve = [&](Arena& arena) {
      scratch = arena.rows<T>(kernel.tasks * (1 + block + kColumns), 2 * kernel.padded);
    };
    with_scratch(carve, [&] {
      parallel(kernel.threads, kernel.tasks, [&](Index task) {
        const Rows<T> own = scratch.from(task * (1 + block + kColumns));
        clear(own[0], {0, kernel.padded});
        copy(own[0], kernel.weight, {0, job.dim});
        const bool tall = job.batch > job.steps;
        const Range rows = tall ? share(job.batch, task, kernel.tasks) : Range{0, job.batch};
        const Range columns = tall ? Range{0, job.steps} : share(job.steps, task, kernel.tasks);
        for (Index i = rows.begin; i < rows.end; i += block) {
          kernel.strip(job, {i, min(i + block, rows.end)}, columns, own);
        }
      });
    });
  }

  static void run(const AllPairsBackward& job) {
    const AllPairsKernel kernel(job);
    const T* d_logits = static_cast<const T*>(job.d_logits);
    Rows<T> d_weights;
    with_scratch([&](Arena& arena) { d_weights = arena.rows<T>(kernel.tasks, job.dim); },
                 [&] {
                   parallel(kernel.threads, kernel.tasks,
                            [&](Index task) { kernel.gradients(job, task, d_weights[task]); });
                   add_rows<T>(job.d_weight, d_weights, kernel.tasks, job.dim);
                 });
    double d_bias = 0;
    for (Index i = 0; d_logits && i < job.batch * job.steps; ++i) d_bias += d_logits[i];
    if (job.d_bias) *static_cast<T*>(job.d_bias) = d_bias;
  }

 private:
  using V = Vector<T>;
  static constexpr int kRows = kRegisters == 32 ? 3 : 1, kColumns = 4;
  static constexpr T kLargest = 40;

  const Manhattan& job;  // `batch` counts x's rows, and `steps` y's
  const T* const weight = static_cast<const T*>(job.weight);
  const Index padded = round_up(job.dim, kLanes<T>), threads = usable_threads(job.threads);
  const Index tasks = tasks_for(double(job.batch) * job.steps * padded / kLanes<T>, threads);

  explicit AllPairsKernel(const Manhattan& job) : job(job) {}

  static const T* row(const Strided& side, Index i) {
    return static_cast<const T*>(side.data) + i * side.inner;
  }

  static FASTRNN_INLINE V similarity(V gap) { return Activations<T>::exp(gap < 0 ? gap : -gap); }
  static FASTRNN_INLINE V lesser(V a, V b) { return a < b ? a : b; }

  // Writes e^v and e^-v, a vector of each in turn. False if a value is too large, or NaN.
  bool exponentials(const T* from, T* to) const {
    V outside{};
    for_vectors<T>({0, job.dim}, [&](Index i, auto lanes) FASTRNN_LAMBDA {
      const V value = lanes.load(from + i), grown = Activations<T>::exp(value);
      outside = value * value <= kLargest * kLargest ? outside : splat<T>(1);
      Whole<T>{}.store(to + 2 * i, grown);
      Whole<T>{}.store(to + 2 * i + kLanes<T>, 1 / grown);
    });
    return sum<T>(outside) == 0;
  }

  // `scratch` holds the padded weight, then room for kColumns of y's rows and for all of `rows`.
  void strip(const AllPairsForward& call, Range rows, Range columns, Rows<T> scratch) const {
    const Rows<T> ys = scratch.from(1), xs = scratch.from(1 + kColumns);
    bool small_rows = true;
    for (Index i = 0; i < round_up(rows.size(), kRows); ++i) {
      small_rows &= exponentials(row(job.x, min(rows.begin + i, rows.end - 1)), xs[i]);
    }
    for (Index j = columns.begin; j < columns.end; j += kColumns) {
      const Index width = min(kColumns, columns.end - j);
      bool small = small_rows && rows.size() > 1;
      for (Index c = 0; small && c < kColumns; ++c) {
        small = exponentials(row(job.y, j + min(c, width - 1)), ys[c]);
      }
      for (Index i = 0; i < rows.size(); i += kRows) {
        Vector<T, 4> sums[kRows] = {};
        if (small) tile(scratch[0], xs[i], ys[0], scratch.stride, sums);
        for (Index r = 0; r < min(kRows, rows.size() - i); ++r) {
          const Index at = rows.begin + i + r;
          for (Index c = 0; c < width; ++c) {
            const T total = small ? sums[r][c] : plain(row(job.x, at), row(job.y, j + c));
            static_cast<T*>(call.logits)[at * job.steps + j + c] =
                total + *static_cast<const T*>(job.bias);
          }
        }
      }
    }
  }

  FASTRNN_INLINE void tile(const T* w, const T* xs, const T* ys, Index stride,
                           Vector<T, 4>* sums) const {
    const Whole<T> lanes;
    V totals[kRows][kColumns] = {};
    for (Index i = 0; i < padded; i += kLanes<T>) {
      const V factor = lanes.load(w + i);
      const auto both = [&](const T* table, int r, int sign) FASTRNN_LAMBDA {
        return lanes.load(table + r * stride + 2 * i + sign * kLanes<T>);
      };
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        const V up = both(xs, r, 0), down = both(xs, r, 1);
#pragma GCC unroll 4
        for (int c = 0; c < kColumns; ++c) {
          totals[r][c] += factor * lesser(up, both(ys, c, 0)) * lesser(down, both(ys, c, 1));
        }
      }
    }
    for (int r = 0; r < kRows; ++r) sums[r] = four_sums<T>(totals[r]);
  }

  T plain(const T* x, const T* y) const {
    V total{};
    for_vectors<T>({0, job.dim}, [&](Index i, auto lanes) FASTRNN_LAMBDA {
      total += lanes.load(weight + i) * similarity(lanes.load(x + i) - lanes.load(y + i));
    });
    return sum<T>(total);
  }

  // A task has some rows of each side, and meets each with all rows of the other.
  void gradients(const AllPairsBackward& call, Index task, T* d_weight) const {
    const T* d_logits = static_cast<const T*>(call.d_logits);
    clear(d_weight, {0, job.dim});
    for (int side = 0; side < 2; ++side) {
      const bool first = side == 0;
      const Strided &own = first ? job.x : job.y, &other = first ? job.y : job.x;
      const Index others = first ? job.steps : job.batch;
      const Range rows = share(first ? job.batch : job.steps, task, tasks);
      T* const d_own = static_cast<T*>(first ? call.d_x : call.d_y);
      for (Index a = rows.begin; a < rows.end && (first || d_own); ++a) {
        for_vectors<T>({0, job.dim}, [&](Index i, auto lanes) FASTRNN_LAMBDA {
          const V value = lanes.load(row(own, a) + i);
          V shares{}, slope{};
          for (Index b = 0; d_logits && b < others; ++b) {
            const V gap = value - lanes.load(row(other, b) + i);
            const V part = d_logits[first ? a * others + b : b * job.steps + a] * similarity(gap);
            shares += part;
            slope += (gap > 0 ? V{} : part) - (gap < 0 ? V{} : part);
          }
          if (d_own) lanes.store(d_own + a * job.dim + i, slope * lanes.load(weight + i));
          if (first) lanes.store(d_weight + i, lanes.load(d_weight + i) + shares);
        });
      }
    }
  }
};

}  // namespace
}  // namespace fastrnn::cpu
