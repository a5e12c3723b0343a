// Attention pooling around its GEMM. Each pass is two launches: a warp for each step, along the
// features; then a block for each strip of features, down the steps. Padding is never read.
#include "cuda/columns.h"
#include "cuda/jobs.h"

namespace fastrnn::cuda {
namespace {

FASTRNN_INLINE int64_t warp_row() { return int64_t(block()) * kWarps + thread() / 32; }

FASTRNN_INLINE bool is_real(const Pooling& job, int64_t row) {
  return row % job.steps < length_of(job.lengths, row / job.steps, job.steps).steps;
}

// Where the weights start in `saved`.
FASTRNN_INLINE int64_t saved_weights(const Pooling& job) {
  return job.batch * job.steps * job.units;
}

template <class T, int V>
struct Score {
  PoolingForward job;

  FASTRNN_INLINE void run() const {
    const int64_t row = warp_row(), units = job.units, shifts = row / job.steps * units;
    if (row >= job.batch * job.steps) return;
    const bool real = is_real(job, row);
    float score = 0;
#pragma unroll 2
    for (int64_t i = thread() % 32 * V; i < units; i += 32 * V) {
      float squashed[V] = {};
      if (real) {
        const auto hidden = load<T, V>(job.saved, row * units + i);
        const auto shift = load<float, V>(job.shift, shifts + i);
        const auto vector = load<float, V>(job.vector, i);
#pragma unroll
        for (int v = 0; v < V; ++v) {
          squashed[v] = cells::Math<float>::tanh(widen(hidden.at[v]) + shift.at[v]);
          score += squashed[v] * vector.at[v];
        }
      }
      store<T>(job.saved, row * units + i, squashed);
    }
    score = across_warp(score);
    if (thread() % 32 == 0) job.scores[row] = score;
  }
};

template <class T, int V>
struct Pool {
  PoolingForward job;

  FASTRNN_INLINE void run() const {
    const Columns<V> own(job.dim);
    const Length length = length_of(job.lengths, own.matrix, job.steps);
    const int64_t start = own.matrix * job.steps;
    const float* scores = job.scores + start;
    float top = -INFINITY, total = 0;
    for (int t = thread() % 32; t < length.steps; t += 32) top = greater(top, scores[t]);
    top = across_warp<Max>(top);
    for (int t = thread() % 32; t < length.steps; t += 32) total += exponential(scores[t] - top);
    const float scale = reciprocal(across_warp(total));
    const auto weight = [&](int t) { return exponential(scores[t] - top) * scale; };

    for (int t = thread(); own.first && t < job.steps; t += kThreads) {
      const float value = (t < length.steps ? weight(t) : 0) + length.poison;
      put<T>(job.weights, start + t, value);
      put<T>(job.saved, saved_weights(job) + start + t, value);
    }
    float sum[V];
#pragma unroll
    for (int v = 0; v < V; ++v) sum[v] = length.poison;
#pragma unroll 4
    for (int t = thread() / 32; t < (own.exists ? length.steps : 0); t += kWarps) {
      const auto x = load<T, V>(job.x, (start + t) * job.dim + own.column);
      const float share = weight(t);
#pragma unroll
      for (int v = 0; v < V; ++v) sum[v] += share * widen(x.at[v]);
    }
    if (own.total(sum)) store<T>(job.pooled, own.matrix * job.dim + own.column, sum);
  }
};

// Leaves the gradient of each weight in `scores`.
template <class T, int V>
struct PoolGrad {
  PoolingBackward job;

  FASTRNN_INLINE void run() const {
    const int64_t row = warp_row(), dim = job.dim, pooled = row / job.steps * dim;
    if (row >= job.batch * job.steps) return;
    const bool real = is_real(job, row);
    const float weight = get<T>(job.saved, saved_weights(job) + row);
    float grad = 0;
#pragma unroll 2
    for (int64_t i = thread() % 32 * V; i < dim; i += 32 * V) {
      float d_x[V] = {};
      if (real && job.d_pooled) {
        const auto x = load<T, V>(job.x, row * dim + i);
        const auto d_pooled = load<T, V>(job.d_pooled, pooled + i);
#pragma unroll
        for (int v = 0; v < V; ++v) {
          grad += widen(x.at[v]) * widen(d_pooled.at[v]);
          d_x[v] = weight * widen(d_pooled.at[v]);
        }
      }
      store<T>(job.d_x, row * dim + i, d_x);
    }
    grad = across_warp(grad);
    if (real && thread() % 32 == 0) job.scores[row] = grad + get<T>(job.d_weights, row);
  }
};

template <class T, int V>
struct ScoreGrad {
  PoolingBackward job;

  FASTRNN_INLINE void run() const {
    const Columns<V> own(job.units);
    const int length = length_of(job.lengths, own.matrix, job.steps).steps;
    const int64_t start = own.matrix * job.steps;
    const auto weight = [&](int t) { return get<T>(job.saved, saved_weights(job) + start + t); };
    float mean = 0, total = 0;
    for (int t = thread() % 32; t < length; t += 32) {
      mean += weight(t) * job.scores[start + t], total += weight(t);
    }
    mean = across_warp(mean) * reciprocal(across_warp(total));  // rounded weights miss a sum of 1

    const auto vector = load<float, V>(own.exists ? job.vector : nullptr, own.column);
    float d_shift[V] = {}, d_vector[V] = {};
#pragma unroll 2
    for (int t = thread() / 32; t < (own.exists ? job.steps : 0); t += kWarps) {
      const int64_t at = (start + t) * job.units + own.column;
      float d_hidden[V] = {};
      if (t < length) {
        const auto saved = load<T, V>(job.saved, at);
        const float d_score = weight(t) * (job.scores[start + t] - mean);
#pragma unroll
        for (int v = 0; v < V; ++v) {
          const float squashed = widen(saved.at[v]);
          d_hidden[v] = d_score * vector.at[v] * (1 - squashed * squashed);
          d_shift[v] += d_hidden[v], d_vector[v] += d_score * squashed;
        }
      }
      store<T>(job.d_hidden, at, d_hidden);
    }
    const int64_t at = own.matrix * job.units + own.column;
    if (own.total(d_shift)) store<float>(job.d_sums, at, d_shift);
    if (own.total(d_vector)) store<float>(job.d_sums, job.batch * job.units + at, d_vector);
  }
};

Launch by_step(const Pooling& job) { return {count_of(job.batch * job.steps, kWarps)}; }

}  // namespace

void run(const PoolingForward& job) {
  with_vector(job.dtype, job.units, {job.saved, job.shift, job.vector}, [&](auto format, auto v) {
    launch(job.queue, by_step(job), Score<decltype(format), v.value>{job});
  });
  with_vector(job.dtype, job.dim, {job.x, job.pooled}, [&](auto format, auto v) {
    launch(job.queue, Columns<v.value>::launch(job.batch, job.dim),
           Pool<decltype(format), v.value>{job});
  });
}

void run(const PoolingBackward& job) {
  with_vector(job.dtype, job.dim, {job.x, job.d_pooled, job.d_x}, [&](auto format, auto v) {
    launch(job.queue, by_step(job), PoolGrad<decltype(format), v.value>{job});
  });
  with_vector(job.dtype, job.units, {job.saved, job.vector, job.d_hidden, job.d_sums},
              [&](auto format, auto v) {
                launch(job.queue, Columns<v.value>::launch(job.batch, job.units),
                       ScoreGrad<decltype(format), v.value>{job});
              });
}

}  // namespace fastrnn::cuda
