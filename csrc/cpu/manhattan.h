// The Manhattan similarity head, split by pair. Backward computes the similarities again.
#pragma once

#include "cpu/activations.h"
#include "cpu/arena.h"

namespace fastrnn::cpu {
namespace {

template <class T>
class ManhattanKernel {
 public:
  static void run(const ManhattanForward& job) {
    const ManhattanKernel kernel(job);
    const T bias = *static_cast<const T*>(job.bias);
    Rows<T> similarity;
    with_scratch([&](Arena& arena) { similarity = arena.rows<T>(kernel.tasks, job.dim); },
                 [&] {
                   kernel.each_pair(similarity, [&](Index, Index b, const T* values) {
                     static_cast<T*>(job.logits)[b] = dot(values, kernel.weight, job.dim) + bias;
                   });
                 });
  }

  static void run(const ManhattanBackward& job) {
    const ManhattanKernel kernel(job);
    const Range features{0, job.dim};
    const auto d_logit = [&](Index b) {
      return job.d_logits ? static_cast<const T*>(job.d_logits)[b] : 0;
    };
    Rows<T> similarity, d_weights;
    const auto carve = [&](Arena& arena) {
      similarity = arena.rows<T>(kernel.tasks, job.dim);
      d_weights = arena.rows<T>(kernel.tasks, job.dim);
    };
    will_fill(job.d_x, job.batch * job.steps * job.dim * sizeof(T));
    will_fill(job.d_y, job.batch * job.steps * job.dim * sizeof(T));
    with_scratch(carve, [&] {
      for (Index task = 0; task < kernel.tasks; ++task) clear(d_weights[task], features);
      kernel.each_pair(similarity, [&](Index task, Index b, T* values) {
        add(d_weights[task], values, features, d_logit(b));
        kernel.pair_grad(job, b, values, d_logit(b));
      });
      add_rows<T>(job.d_weight, d_weights, kernel.tasks, job.dim);
    });
    double d_bias = 0;
    for (Index b = 0; b < job.batch; ++b) d_bias += d_logit(b);
    if (job.d_bias) *static_cast<T*>(job.d_bias) = d_bias;
  }

 private:
  const Manhattan& job;
  const T* const weight = static_cast<const T*>(job.weight);
  const Index threads = usable_threads(job.threads);
  // Split where torch does, which leaves each thread the half that its cache already holds.
  const Index tasks = min(
      job.batch, tasks_for(4.0 * job.batch * (job.steps + 4) * job.dim / kLanes<float>, threads));

  explicit ManhattanKernel(const Manhattan& job) : job(job) {}

  const T* at(const Strided& side, Index b, Index t) const {
    const Index offset = job.aligned ? b * side.outer + t * side.inner : b * side.inner;
    return side.data ? static_cast<const T*>(side.data) + offset : nullptr;
  }

  template <class Lanes>
  static FASTRNN_INLINE Vector<T> difference(const T* x, const T* y, Index i, Lanes lanes) {
    return y ? lanes.load(x + i) - lanes.load(y + i) : lanes.load(x + i);
  }

  // Calls visit(task, b, exp(-distance)) for each pair.
  template <class Visit>
  void each_pair(Rows<T> scratch, Visit visit) const {
    parallel(threads, tasks, [&](Index task) {
      T* values = scratch[task];
      const Range own = share(job.batch, task, tasks);
      for (Index b = own.begin; b < own.end; ++b) {
        for (Index t = 0; t < job.steps; ++t) {
          const T *x = at(job.x, b, t), *y = at(job.y, b, t);
          const bool last = t == job.steps - 1;
          for_vectors<T>({0, job.dim}, [=](Index i, auto lanes) FASTRNN_LAMBDA {
            const Vector<T> gap = difference(x, y, i, lanes);
            auto exponent =
                (Vector<T>)((Vector<Bits<T>>)gap | Bits<T>{1} << (8 * sizeof(T) - 1));  // -|gap|
            if (t) exponent += lanes.load(values + i);
            lanes.store(values + i, last ? Activations<T>::exp(exponent) : exponent);
          });
        }
        visit(task, b, values);
      }
    });
  }

  // Overwrites the similarities.
  void pair_grad(const ManhattanBackward& call, Index b, T* values, T d_logit) const {
    const T* w = weight;
    for_vectors<T>({0, job.dim}, [=](Index i, auto lanes) FASTRNN_LAMBDA {
      lanes.store(values + i, d_logit * lanes.load(w + i) * lanes.load(values + i));
    });
    for (Index t = 0; t < job.steps; ++t) {
      const T *x = at(job.x, b, t), *y = at(job.y, b, t);
      const Index row = (b * job.steps + t) * job.dim;
      T *d_x = static_cast<T*>(call.d_x), *d_y = static_cast<T*>(call.d_y);
      for_vectors<T>({0, job.dim}, [=](Index i, auto lanes) FASTRNN_LAMBDA {
        const Vector<T> gap = difference(x, y, i, lanes), slope = lanes.load(values + i);
        const Vector<T> grad = (gap < 0 ? Vector<T>{} : slope) - (gap > 0 ? Vector<T>{} : slope);
        if (d_x) lanes.store(d_x + row + i, -grad);
        if (d_y) lanes.store(d_y + row + i, grad);
      });
    }
  }
};

}  // namespace
}  // namespace fastrnn::cpu
