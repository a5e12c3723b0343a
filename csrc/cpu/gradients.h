// The part of the backward pass that needs no recurrence: the gradients of the input and the
// weights, made from one chunk of steps at a time while that is still in the cache.
#pragma once

#include "cpu/worker.h"

namespace fastrnn::cpu {
namespace {

template <class T>
class GradientWorker : public Worker<T> {
 protected:
  using W = Worker<T>;
  using W::cell, W::plan, W::hidden, W::width, W::gate_size, W::direct_size, W::norm, W::projected;
  using W::recurrent_size, W::weights, W::units, W::outputs, W::offset;

  // One member's sums for the parameters that are vectors, in one block.
  struct Sums {
    T *b_ih, *b_hh, *gain_ih, *gain_hh, *gain_c, *bias_c;
  };

  const RecurrenceBackward& job;
  const Index capacity = W::chunk_tokens();
  const bool shares_gradient = cell.additive && !norm;

  // What the time loop fills, with a row for each token of the chunk.
  Rows<T> d_x, d_r;    // the gradients of the products with W_ih and W_hh
  Rows<T> masked_h;    // what W_hh multiplied, if there is an input mask
  Rows<T> link_input;  // what the link's GEMM, or W_hr, multiplied
  Rows<T> d_new_h;     // the gradient of the product with W_hr
  Sums sums;

  GradientWorker(const Layer<T>& layer, const RecurrenceBackward& job, Index index)
      : W(layer, index), job(job) {}

  void carve(Arena& team, Arena& own) {
    d_x = team.rows<T>(capacity, gate_size);
    d_r = shares_gradient ? d_x : team.rows<T>(capacity, recurrent_size);
    masked_h = team.rows<T>(job.input_mask ? capacity : 0, width);
    link_input = team.rows<T>(W::gemm_link || projected ? capacity : 0, hidden);
    d_new_h = team.rows<T>(projected * capacity, width);

    // The first slice adds up in the results, and the others in matrices of their own.
    const auto matrix = [&](void* result, Index size) {
      T* own_matrix = team.take<T>(plan.slices > 1 ? size : 0);
      return result && W::slice ? own_matrix : static_cast<T*>(result);
    };
    d_w_ih = matrix(wanted.w_ih, gate_size * job.input);
    d_w_hh = matrix(wanted.w_hh, recurrent_size * width);
    d_w_hr = matrix(wanted.w_hr, projected * width * hidden);

    T* block = own.take<T>(sums_size());
    if (block) {
      T *gains = block + gate_size + recurrent_size, *last = gains + (gains - block) * norm;
      sums = {block, block + gate_size, gains, gains + gate_size, last, last + hidden};
    }
    ones = own.take<T>(capacity);
    x_rows = own.take<const T*>(capacity);
    h_rows = own.take<const T*>(capacity);
    d_input_rows = own.take<T*>(capacity);
    ih_buffer = own.take<T>(job.d_x ? ih_form.buffer_size(W::most_owned(job.input)) : 0);
    panels =
        own.take<T>(packed_size<T>(min(capacity, kDepthBlock), max(job.input, max(hidden, width))));
  }

  void begin_gradients() {
    clear(sums.b_ih, {0, sums_size()});
    for (Index i = 0; i < capacity; ++i) ones[i] = 1;
    if (!W::slice && !W::member) {
      will_fill(d_w_ih, gate_size * job.input * sizeof(T));
      will_fill(d_w_hh, recurrent_size * width * sizeof(T));
    }
    if (!job.d_x) return;
    ih = ih_form.prepare(weights.w_ih, inputs, ih_buffer);
    W::each_padding([&](Index t, Index i) { clear(d_input(t, i), inputs); });
  }

  void list_tokens(Index t, Index count, Index first) {
    for (Index i = 0; i < count; ++i) {
      x_rows[first + i] = W::at(job.x, t, i);
      h_rows[first + i] =
          job.input_mask ? masked_h[first + i] : W::saved_row(job.saved, t, i) + job.layout.h;
      if (job.d_x) d_input_rows[first + i] = d_input(t, i);
    }
  }

  void add_chunk(Index tokens) {
    if (job.d_x) multiply<T>({tokens, d_x, ih, {nullptr, 0, d_input_rows, inputs.begin}});
    Index first = 0;
    do {  // at least once, which writes zeros if there is no token at all
      const Range part{first, min(tokens, first + kDepthBlock)};
      add_matrix(d_w_ih, d_x, {nullptr, 0, x_rows}, job.input, part, 0, cell.gates);
      add_matrix(d_w_hh, d_r, {nullptr, 0, h_rows}, width, part, 0, cell.direct_gates);
      add_matrix(d_w_hh, d_r, link_input, hidden, part, cell.direct_gates, cell.recurrent_gates);
      if (d_w_hr) {
        const Operand<T> factors =
            pack<T>(link_input.from(first), part.size(), hidden, panels, job.bfloat16);
        multiply_transposed<T>(d_new_h.from(first), outputs, factors, {d_w_hr, hidden}, started);
      }
      started = true;
    } while ((first += kDepthBlock) < tokens);
    if (!norm && (wanted.b_ih || wanted.b_hh)) {
      add_columns(sums.b_ih, d_x, tokens, cell.gates);
      if (!shares_gradient) add_columns(sums.b_hh, d_r, tokens, cell.recurrent_gates);
    }
  }

  // Adds up what the workers made apart. make(i) gives worker i's view of its buffers.
  template <class Make>
  static void add_up(const RecurrenceBackward& job, const Layer<T>& layer, const Make& make) {
    const Plan& plan = layer.plan;
    const Index per_direction = plan.slices * plan.members, gates = layer.gate_size;
    const Index input_size = shared_bytes(job) / sizeof(T);
    const Index matrices = (plan.slices - 1) * gates * (job.input + job.width);
    const Index tasks = tasks_for((input_size + matrices) / kLanes<T>, plan.threads);
    parallel(plan.threads, tasks, [&](Index task) {
      const auto add_part = [&](void* result, const T* part, Index size, bool first) {
        const Range range = share(size, task, tasks, kLine<T>);
        T* to = static_cast<T*>(result);
        if (to) first ? copy(to, part, range) : add(to, part, range);
      };
      for (Index index = 0; index < layer.workers(); ++index) {
        const GradientWorker worker = make(index);
        const Weights& to = worker.wanted;
        const Sums& from = worker.sums;
        const bool first = index % per_direction == 0;
        add_part(to.b_ih, from.b_ih, gates, first);
        add_part(to.b_hh, worker.shares_gradient ? from.b_ih : from.b_hh, layer.recurrent_size,
                 first);
        add_part(to.gain_ih, from.gain_ih, gates, first);
        add_part(to.gain_hh, from.gain_hh, layer.recurrent_size, first);
        add_part(to.gain_c, from.gain_c, max(layer.cell.vectors, 1) * job.hidden, first);
        add_part(to.bias_c, from.bias_c, job.hidden, first);
        if (worker.slice && !worker.member) {
          add_part(to.w_ih, worker.d_w_ih, gates * job.input, false);
          add_part(to.w_hh, worker.d_w_hh, layer.recurrent_size * job.width, false);
          add_part(to.w_hr, worker.d_w_hr, job.width * job.hidden, false);
        }
      }
      if (input_size) add_part(job.d_x, reinterpret_cast<T*>(layer.shared), input_size, false);
    });
  }

 public:
  // The reverse direction writes its share of the input's gradient apart.
  static Index shared_bytes(const RecurrenceBackward& job) {
    return job.d_x && job.directions == 2 ? job.rows * job.input * sizeof(T) : 0;
  }

 private:
  const Weights& wanted = job.d_weights[W::direction];
  const Range inputs = W::owned(job.input);
  const PlainWeights<T> ih_form{gate_size, job.input, plan.tokens, W::bfloat16};
  T *d_w_ih, *d_w_hh, *d_w_hr, *ih_buffer, *panels, *ones;
  const T **x_rows, **h_rows;
  T** d_input_rows;
  Operand<T> ih;
  bool started = false;

  Index sums_size() const {
    return (1 + norm) * (gate_size + recurrent_size) + (2 * W::norm_link + cell.vectors) * hidden;
  }

  T* d_input(Index t, Index i) const {
    return offset(W::direction ? W::shared : job.d_x, W::row(t, i) * job.input);
  }

  void add_matrix(T* result, Rows<const T> grads, Rows<const T> factors, Index size, Range tokens,
                  Index first_gate, Index last_gate) const {
    if (!result || first_gate == last_gate) return;
    const Operand<T> packed =
        pack(factors.from(tokens.begin), tokens.size(), size, panels, job.bfloat16);
    W::each_block(first_gate, last_gate, [&](Range columns) {
      multiply_transposed<T>(grads.from(tokens.begin), columns, packed, {result, size}, started);
    });
  }

  void add_columns(T* total, Rows<const T> grads, Index tokens, Index gates) const {
    W::each_block(0, gates, [&](Range columns) {
      const Rows<T> to{total + columns.begin};
      const Operand<T> rows = in_place(grads.from(0, columns.begin), tokens, columns.size());
      multiply<T>({1, {ones}, rows, to, to});
    });
  }
};

}  // namespace
}  // namespace fastrnn::cpu
