// Attention pooling. The GEMMs are split by token and the softmax by sequence; padding is skipped.
#pragma once

#include "cpu/activations.h"
#include "cpu/gemm.h"

namespace fastrnn::cpu {
namespace {

template <class T>
class PoolingKernel {
 public:
  static void run(const PoolingForward& job) {
    PoolingKernel(job).forward(static_cast<T*>(job.pooled), static_cast<T*>(job.weights),
                               static_cast<T*>(job.saved));
  }

  static void run(const PoolingBackward& job) { PoolingKernel(job).backward(job); }

 private:
  static constexpr Index kChunk = 192;  // tokens in one GEMM

  const Pooling& job;
  const Index steps = job.steps, dim = job.dim, units = job.units, rows = job.batch * steps;
  const T* const vector = static_cast<const T*>(job.vector);
  const Index threads = usable_threads(job.threads);
  Index tokens = 0, gemm_tasks, row_tasks;
  Index *first_token, *token_row;  // of each sequence; b * steps + t of each token
  const T** x_rows;

  explicit PoolingKernel(const Pooling& job) : job(job) {
    for (Index b = 0; b < job.batch; ++b) tokens += length(b);
    const double vectors = double(tokens) * ceil_div(units, kLanes<T>);
    gemm_tasks = tasks_for(vectors * (dim + 20) / 2, threads);
    row_tasks = min(job.batch, tasks_for(double(rows) * ceil_div(dim + units, kLanes<T>), threads));
  }

  Index length(Index b) const { return job.lengths ? job.lengths[b] : steps; }

  void carve_lists(Arena& arena) {
    first_token = arena.take<Index>(job.batch);
    token_row = arena.take<Index>(tokens);
    x_rows = arena.take<const T*>(tokens);
  }

  void list_tokens() {
    for (Index b = 0, token = 0; b < job.batch; ++b) {
      first_token[b] = token;
      for (Index t = 0; t < length(b); ++t, ++token) {
        token_row[token] = b * steps + t;
        x_rows[token] = static_cast<const T*>(job.x.data) + b * job.x.outer + t * job.x.inner;
      }
    }
  }

  // Calls visit(task, b) for each sequence.
  template <class Visit>
  void each_sequence(Visit visit) const {
    parallel(threads, row_tasks, [&](Index task) {
      const Range own = share(job.batch, task, row_tasks);
      for (Index b = own.begin; b < own.end; ++b) visit(task, b);
    });
  }

  // Packs the weights into one buffer that all threads read.
  template <class Form>
  Operand<T> prepare(const Form& form, Index columns, T* buffer) const {
    if (!form.packs()) return form.prepare(job.weight, {0, columns}, buffer);
    const Index tasks = tasks_for(form.depth * columns / 4, threads);
    parallel(threads, tasks, [&](Index task) {
      const Range own = share(columns, task, tasks, kPanel<T>);
      if (own.size()) form.prepare(job.weight, own, buffer + own.begin * form.depth);
    });
    return paired(packed(buffer, form.depth, columns), form.bfloat16);
  }

  void forward(T* pooled, T* weights, T* saved) {
    const TransposedWeights<T> form{dim, units, tokens, job.bfloat16 != 0};
    const Index chunk = min(kChunk, tokens);
    T* buffer;
    Rows<T> hidden;
    const auto carve = [&](Arena& arena) {
      carve_lists(arena);
      buffer = arena.take<T>(form.buffer_size(units));
      hidden = arena.rows<T>(gemm_tasks * chunk, units);
    };
    will_fill(saved, rows * units * sizeof(T));
    with_scratch(carve, [&] {
      list_tokens();
      const Operand<T> weight = prepare(form, units, buffer);
      parallel(threads, gemm_tasks, [&](Index task) {
        const Range own = share(tokens, task, gemm_tasks);
        const Rows<T> own_hidden = hidden.from(task * chunk);
        for (Index first = own.begin; first < own.end; first += chunk) {
          const Index count = min(chunk, own.end - first);
          multiply<T>({count, {nullptr, 0, x_rows + first}, weight, own_hidden});
          for (Index i = 0; i < count; ++i) {
            const Index row = token_row[first + i];
            weights[row] = score(own_hidden[i], row / steps, saved ? saved + row * units : nullptr);
          }
        }
      });
      each_sequence([&](Index, Index b) {
        T* alpha = weights + b * steps;
        softmax(alpha, length(b));
        clear(alpha, {length(b), steps});
        if (saved) copy<T>(saved + rows * units + b * steps, alpha, {0, steps});
        clear(pooled + b * dim, {0, dim});
        for (Index t = 0; t < length(b); ++t) {
          add(pooled + b * dim, x_rows[first_token[b] + t], {0, dim}, alpha[t]);
        }
      });
    });
  }

  T score(const T* hidden, Index b, T* saved) const {
    const T *shift = static_cast<const T*>(job.shift) + b * job.shift_stride, *v = vector;
    Vector<T> total{};
    for_vectors<T>({0, units}, [&](Index i, auto lanes) FASTRNN_LAMBDA {
      const Vector<T> value = Activations<T>::tanh(lanes.load(hidden + i) + lanes.load(shift + i));
      if (saved) lanes.store(saved + i, value);
      total += value * lanes.load(v + i);
    });
    return sum<T>(total);
  }

  static void softmax(T* scores, Index count) {
    T top = count ? scores[0] : 0;
    for (Index t = 1; t < count; ++t) top = scores[t] > top ? scores[t] : top;
    Vector<T> total{};
    for_vectors<T>({0, count}, [&](Index t, auto lanes) FASTRNN_LAMBDA {
      const Vector<T> value = lanes.only(Activations<T>::exp(lanes.load(scores + t) - top));
      lanes.store(scores + t, value);
      total += value;
    });
    const T scale = 1 / sum<T>(total);
    for (Index t = 0; t < count; ++t) scores[t] *= scale;
  }

  void backward(const PoolingBackward& call) {
    const PlainWeights<T> form{units, dim, tokens, job.bfloat16 != 0};
    T *d_x = static_cast<T*>(call.d_x), *d_weight = static_cast<T*>(call.d_weight);
    T *buffer, *panels, *d_alpha, **d_x_rows;
    Rows<T> d_hidden, d_vectors, d_shifts;
    const Index chunk = min(kChunk, tokens);
    const auto carve = [&](Arena& arena) {
      carve_lists(arena);
      d_x_rows = arena.take<T*>(tokens);
      d_alpha = arena.take<T>(tokens);
      buffer = arena.take<T>(d_x ? form.buffer_size(dim) : 0);
      panels = arena.take<T>(packed_size<T>(chunk, dim));
      d_hidden = arena.rows<T>(tokens, units);
      d_vectors = arena.rows<T>(row_tasks, units);
      d_shifts = arena.rows<T>(row_tasks, units);
    };
    will_fill(d_x, rows * dim * sizeof(T));
    will_fill(d_weight, units * dim * sizeof(T));
    with_scratch(carve, [&] {
      list_tokens();
      for (Index task = 0; task < row_tasks; ++task) {
        clear(d_vectors[task], {0, units});
        clear(d_shifts[task], {0, units});
      }
      each_sequence([&](Index task, Index b) {
        const Index first = first_token[b];
        T* d_shift = d_shifts[task];
        if (call.d_shift && job.shift_stride) {
          d_shift = static_cast<T*>(call.d_shift) + b * units;
          clear(d_shift, {0, units});
        }
        sequence_grad(call, b, d_alpha + first, d_hidden.from(first), d_shift, d_vectors[task]);
        for (Index t = 0; d_x && t < length(b); ++t) {
          d_x_rows[first + t] = d_x + (b * steps + t) * dim;
        }
      });
      add_rows<T>(call.d_vector, d_vectors, row_tasks, units);
      if (!job.shift_stride) add_rows<T>(call.d_shift, d_shifts, row_tasks, units);
      const Operand<T> weight = d_x ? prepare(form, dim, buffer) : Operand<T>{};
      parallel(threads, gemm_tasks, [&](Index task) {
        const Range own = share(d_x ? tokens : 0, task, gemm_tasks);
        for (Index first = own.begin; first < own.end; first += chunk) {
          const Rows<T> to{nullptr, 0, d_x_rows + first};
          multiply<T>({min(chunk, own.end - first), d_hidden.from(first), weight, to, to});
        }
        const Range columns = share(d_weight ? dim : 0, task, gemm_tasks, kPanel<T>);
        for (Index first = 0; columns.size() && (first < tokens || !first); first += kChunk) {
          const Rows<const T> x{nullptr, 0, x_rows + first, columns.begin};
          const Operand<T> factors = pack(x, min(chunk, tokens - first), columns.size(),
                                          panels + columns.begin * chunk, job.bfloat16);
          multiply_transposed<T>(d_hidden.from(first), {0, units}, factors,
                                 {d_weight + columns.begin, dim}, first > 0);
        }
      });
    });
  }

  // Goes back through one sequence's weighted sum, softmax and tanh.
  void sequence_grad(const PoolingBackward& call, Index b, T* d_alpha, Rows<T> d_hidden, T* d_shift,
                     T* d_vector) const {
    const T *saved = static_cast<const T*>(call.saved), *alpha = saved + rows * units + b * steps;
    const T* d_pooled = call.d_pooled ? static_cast<const T*>(call.d_pooled) + b * dim : nullptr;
    const T *d_weights = static_cast<const T*>(call.d_weights), *v = vector;
    T mean = 0;
    for (Index t = 0; t < length(b); ++t) {
      d_alpha[t] = (d_pooled ? dot(x_rows[first_token[b] + t], d_pooled, dim) : 0) +
                   (d_weights ? d_weights[b * steps + t] : 0);
      mean += alpha[t] * d_alpha[t];
    }
    for (Index t = 0; t < length(b); ++t) {
      const T d_score = alpha[t] * (d_alpha[t] - mean), *squashed = saved + (b * steps + t) * units;
      T* to = d_hidden[t];
      for_vectors<T>({0, units}, [=](Index i, auto lanes) FASTRNN_LAMBDA {
        const Vector<T> value = lanes.load(squashed + i);
        const Vector<T> grad = d_score * lanes.load(v + i) * (1 - value * value);
        lanes.store(to + i, grad);
        lanes.store(d_shift + i, lanes.load(d_shift + i) + grad);
        lanes.store(d_vector + i, lanes.load(d_vector + i) + d_score * value);
      });
    }
    for (Index t = 0; call.d_x && t < steps; ++t) {
      T* d_x = static_cast<T*>(call.d_x) + (b * steps + t) * dim;
      const bool weighted = d_pooled && t < length(b);
      const T share = weighted ? alpha[t] : 0;
      for_vectors<T>({0, dim}, [=](Index i, auto lanes) FASTRNN_LAMBDA {
        lanes.store(d_x + i, weighted ? share * lanes.load(d_pooled + i) : Vector<T>{});
      });
    }
  }
};

}  // namespace
}  // namespace fastrnn::cpu
