// The Manhattan head. A thread has V features of one pair, through all their steps.
#include "cuda/columns.h"
#include "cuda/jobs.h"

namespace fastrnn::cuda {
namespace {

// The weight and the bias are each in T or in float32, and so are their gradients.
template <class T>
FASTRNN_INLINE float get_either(bool wide, const void* array, int64_t i) {
  return wide ? get<float>(array, i) : get<T>(array, i);
}

template <class T>
FASTRNN_INLINE void put_either(bool wide, void* array, int64_t i, float value) {
  wide ? put<float>(array, i, value) : put<T>(array, i, value);
}

template <class T, int V>
FASTRNN_INLINE Pack<float, V> difference(const Manhattan& job, int64_t at) {
  const auto x = load<T, V>(job.x, at), y = load<T, V>(job.y, at);
  Pack<float, V> result;
#pragma unroll
  for (int v = 0; v < V; ++v) result.at[v] = widen(x.at[v]) - widen(y.at[v]);
  return result;
}

template <class T, int V>
FASTRNN_INLINE Pack<float, V> similarity(const Manhattan& job, int64_t pair, int64_t feature) {
  Pack<float, V> sum = {};
#pragma unroll 4
  for (int64_t t = 0; t < job.steps; ++t) {
    const auto apart = difference<T, V>(job, (pair * job.steps + t) * job.dim + feature);
#pragma unroll
    for (int v = 0; v < V; ++v) sum.at[v] += fabsf(apart.at[v]);
  }
#pragma unroll
  for (int v = 0; v < V; ++v) sum.at[v] = exponential(-sum.at[v]);
  return sum;
}

// A block for each pair.
template <class T, int V>
struct Logit {
  ManhattanForward job;

  FASTRNN_INLINE void run() const {
    float logit = 0;
    for (int64_t i = thread() * V; i < job.dim; i += kThreads * V) {
      const auto alike = similarity<T, V>(job, block(), i);
#pragma unroll
      for (int v = 0; v < V; ++v) {
        logit += alike.at[v] * get_either<T>(job.wide_weight, job.weight, i + v);
      }
    }
    logit = across_block(logit) + get_either<T>(job.wide_bias, job.bias, 0);
    if (thread() == 0) put<T>(job.logits, block(), logit);
  }
};

template <class T, int V>
struct InputGrad {
  ManhattanBackward job;

  FASTRNN_INLINE void run() const {
    const int64_t own = (int64_t(block()) * kThreads + thread()) * V;
    const int64_t pair = own / job.dim, feature = own % job.dim;
    if (pair >= job.batch) return;
    auto grad = similarity<T, V>(job, pair, feature);
#pragma unroll
    for (int v = 0; v < V; ++v) grad.at[v] *= get<T>(job.d_logits, pair);
    store<float>(job.terms, own, grad.at);
#pragma unroll
    for (int v = 0; v < V; ++v) {
      grad.at[v] *= get_either<T>(job.wide_weight, job.weight, feature + v);
    }
#pragma unroll 2
    for (int64_t t = 0; t < job.steps; ++t) {
      const int64_t at = (pair * job.steps + t) * job.dim + feature;
      const auto apart = difference<T, V>(job, at);
      float d_x[V], d_y[V];
#pragma unroll
      for (int v = 0; v < V; ++v) {
        d_y[v] = grad.at[v] * float((apart.at[v] > 0) - (apart.at[v] < 0)), d_x[v] = -d_y[v];
      }
      store<T>(job.d_x, at, d_x);
      store<T>(job.d_y, at, d_y);
    }
  }
};

// Sums over the pairs in a fixed order, so that the result repeats bit for bit.
template <class T>
struct WeightGrad {
  ManhattanBackward job;

  FASTRNN_INLINE void run() const {
    const Columns<1> own(job.dim);
    float sum[1] = {}, bias = 0;
#pragma unroll 4
    for (int64_t pair = thread() / 32; pair < (own.exists ? job.batch : 0); pair += kWarps) {
      sum[0] += job.terms[pair * job.dim + own.column];
    }
    if (own.total(sum)) put_either<T>(job.wide_weight, job.d_weight, own.column, sum[0]);
    if (!own.first || thread() >= 32) return;
    for (int64_t pair = thread(); pair < job.batch; pair += 32) bias += get<T>(job.d_logits, pair);
    bias = across_warp(bias);
    if (thread() == 0) put_either<T>(job.wide_bias, job.d_bias, 0, bias);
  }
};

}  // namespace

void run(const ManhattanForward& job) {
  with_vector(job.dtype, job.dim, {job.x, job.y}, [&](auto format, auto v) {
    launch(job.queue, {job.batch, kReductionBytes}, Logit<decltype(format), v.value>{job});
  });
}

void run(const ManhattanBackward& job) {
  const std::initializer_list<const void*> arrays = {job.x, job.y, job.d_x, job.d_y, job.terms};
  with_vector(job.dtype, job.dim, arrays, [&](auto format, auto v) {
    using T = decltype(format);
    const Launch shape = {count_of(job.batch * job.dim, kThreads * v.value)};
    launch(job.queue, shape, InputGrad<T, v.value>{job});
    if (job.terms) launch(job.queue, Columns<1>::launch(1, job.dim), WeightGrad<T>{job});
  });
}

}  // namespace fastrnn::cuda
