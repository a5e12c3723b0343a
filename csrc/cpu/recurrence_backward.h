// The backward time loop, for every cell and option.
#pragma once

#include "cpu/gradients.h"

namespace fastrnn::cpu {
namespace {

template <class T>
class BackwardWorker : public GradientWorker<T> {
  using W = GradientWorker<T>;
  using W::job, W::cell, W::plan, W::hidden, W::width, W::direct_size, W::norm, W::projected;
  using W::weights, W::units, W::outputs, W::offset, W::each_row, W::sync,
      W::sync_if_rows_are_owned;

 public:
  static void run(const RecurrenceBackward& job) {
    launch<BackwardWorker, T>(job, true, {}, [&](const Layer<T>& layer, const auto& make) {
      W::add_up(job, layer, make);
    });
  }

  BackwardWorker(const Layer<T>& layer, const RecurrenceBackward& job, Index index)
      : W(layer, job, index) {}

  void carve(Arena& team, Arena& own) {
    W::carve(team, own);
    const Index count = plan.sequences;
    dh = W::owned_rows(team, own, count, width);
    dc = W::owned_rows(team, own, count, hidden, cell.extra_states);
    d_fresh = team.rows<T>(count, hidden);
    du = team.rows<T>(linked * count, hidden);
    d_masked = team.rows<T>(job.input_mask ? count : 0, width);
    hh_buffer = own.take<T>(hh_form.buffer_size(W::most_owned(width)));
    link_buffer = own.take<T>(link_form.buffer_size(W::most_owned(hidden)));
    W::interpreter.carve(cell.program, own);
  }

  void work(Barrier& barrier) {
    W::barrier = &barrier;
    W::find_sequences();
    W::begin_gradients();
    W::interpreter.start(hidden, W::block_stride(hidden), weights.gain_c, W::sums.gain_c);
    if (direct_size) hh = hh_form.prepare(weights.w_hh, outputs, hh_buffer);
    if (W::gemm_link || projected) {
      const void* matrix = projected ? weights.w_hr : offset(weights.w_hh, direct_size * width);
      link = link_form.prepare(matrix, units, link_buffer);
    }
    each_row(W::sequences, outputs, width, [&](Index i, Range columns) {
      copy<T>(dh[i], W::state(job.d_h_n, i, width), columns);
    });
    W::read_states(dc, job.d_c_n);

    Index step = W::steps - 1;
    do {
      Index tokens = 0;
      for (Index count; step >= 0 && tokens + (count = W::running(step)) <= W::capacity; --step) {
        retreat(step, count, tokens);
        tokens += count;
      }
      W::add_chunk(tokens);
      sync();
    } while (step >= 0);

    each_row(job.d_h0 ? W::sequences : 0, outputs, width, [&](Index i, Range columns) {
      copy<T>(W::state(job.d_h0, i, width), dh[i], columns);
    });
    W::write_states(job.d_c0, dc);
  }

 private:
  const bool linked = W::gemm_link || W::norm_link;
  // Whether the new h's gradient needs a pass of its own, before the cell's.
  const bool splits =
      linked || projected || W::job.zone_mask || W::job.zoneout || W::job.input_mask;
  const PlainWeights<T> hh_form{direct_size, width, plan.tokens, W::bfloat16};
  // W_hr, or W_hh's last block: no cell has both.
  const PlainWeights<T> link_form{W::gemm_link || projected ? width : 0, hidden, plan.tokens,
                                  W::bfloat16};
  Rows<T> dh, dc, du, d_masked;
  Rows<T> d_fresh;  // the gradient of the cell's output, before projection and zoneout
  T *hh_buffer, *link_buffer;
  Operand<T> hh = {}, link;

  // Undoes one step, whose `count` tokens have their places in the chunk from `first` on.
  void retreat(Index step, Index count, Index first) {
    const Index t = W::time(step);
    W::list_tokens(t, count, first);
    if (splits) enter(t, count, first);
    if (projected) {
      sync();
      multiply<T>({count, W::d_new_h.from(first), link, d_fresh.from(0, units.begin)});
      sync_if_rows_are_owned();
    }
    if (linked) cross_link(t, count, first);
    each_row(count, units, hidden, [&](Index i, Range columns) FASTRNN_LAMBDA {
      BackwardRow<T> row = view(t, i, first);
      W::look_ahead(step, -1, i, count, [&](Index later, Index j) FASTRNN_LAMBDA {
        row.next_keep = W::saved_row(job.saved, later, j), row.next_d_out = d_out(later, j);
      });
      if (W::gemm_link && job.input_mask) W::apply_mask(du[i], du[i], i, columns);
      cell.program ? W::interpreter.grad(row, columns) : cell.grad(row, columns);
      if (W::gemm_link && job.input_mask) W::apply_mask(row.inner, row.inner, i, columns);
      if (norm) normalise_gates(row);
    });
    sync();

    // Sequences whose first step this is pass nothing further, unless h0 wants it.
    const Index live = !direct_size ? 0 : job.d_h0 ? count : min(count, W::running(step - 1));
    const Rows<T> to = (job.input_mask ? d_masked : dh).from(0, outputs.begin);
    multiply<T>({live, W::d_r.from(first), hh, to, job.input_mask ? Rows<T>{} : to});
    sync_if_rows_are_owned();
    if (job.input_mask || job.resets) leave(t, count, live);
  }

  const T* d_out(Index t, Index i) const {
    return offset(W::at(job.d_out, t, i), W::direction * width);
  }

  FASTRNN_INLINE BackwardRow<T> view(Index t, Index i, Index first) const {
    const T* saved = W::saved_row(job.saved, t, i);
    T* factor = W::gemm_link || projected ? W::link_input[first + i] : nullptr;
    return {hidden,
            saved,
            nullptr,
            nullptr,
            projected ? nullptr : saved + job.layout.h,
            linked ? saved + job.layout.u : nullptr,
            splits ? d_fresh[i] : nullptr,
            W::result(job.d_cells, t, i, W::c_size),
            d_out(t, i),
            W::zone(t, i, width),
            dh[i],
            dc[i],
            W::d_x[first + i],
            W::shares_gradient ? nullptr : W::d_r[first + i],
            du[i],
            projected ? nullptr : factor,
            projected ? factor : nullptr};
  }

  // Adds the output's gradient to the state's, and splits it between the old h and the new.
  void enter(Index t, Index count, Index first) {
    each_row(count, outputs, width, [&](Index i, Range columns) {
      const Zone<T> zone = W::zone(t, i, 0);
      const T* d_out = this->d_out(t, i);
      T *d_old = dh[i], *d_new = projected ? W::d_new_h[first + i] : d_fresh[i];
      for_vectors<T>(columns, [=](Index n, auto lanes) FASTRNN_LAMBDA {
        Vector<T> grad = lanes.load(d_old + n), kept{};
        if (d_out) grad += lanes.load(d_out + n);
        if (zone.on()) kept = zone.load(lanes, n) * grad;
        lanes.store(d_old + n, kept);
        lanes.store(d_new + n, grad - kept);
      });
      if (job.input_mask) {
        const T* h = W::saved_row(job.saved, t, i) + job.layout.h;
        W::apply_mask(W::masked_h[first + i], h, i, columns);
      }
    });
  }

  void normalise_recurrent(const T* saved, T* dr, Index group) const {
    normalise_grad<T>(dr, W::norm_group(group, W::recurrent_size), offset(weights.gain_hh, 0),
                      saved + job.layout.r_hat, saved[job.layout.scales + W::norm_groups + group],
                      W::sums.gain_hh, W::sums.b_hh);
  }

  void normalise_gates(const BackwardRow<T>& row) const {
    for (Index group = 0; group < W::norm_groups; ++group) {
      const Range range = W::norm_group(group, W::gate_size);
      normalise_grad<T>(row.dx, range, offset(weights.gain_ih, 0), row.keep + job.layout.x_hat,
                        row.keep[job.layout.scales + group], W::sums.gain_ih, W::sums.b_ih);
      if (range.begin < direct_size) normalise_recurrent(row.keep, row.dr, group);
    }
  }

  // Leaves in du the gradient of the link's input.
  void cross_link(Index t, Index count, Index first) {
    each_row(count, units, hidden, [&](Index i, Range columns) {
      BackwardRow<T> row = view(t, i, first);
      if (W::gemm_link) row.du = W::d_r[first + i] + direct_size;
      cell.close_grad(row, columns);
      if (W::norm_link) {
        normalise_grad<T>(row.du, columns, offset(weights.gain_c, 0), row.keep + job.layout.u_hat,
                          row.keep[job.layout.scales + 2 * W::norm_groups], W::sums.gain_c,
                          W::sums.bias_c);
      } else if (norm) {
        normalise_recurrent(row.keep, row.dr, 1);
      }
    });
    if (W::gemm_link) {
      sync();
      multiply<T>({count, W::d_r.from(first, direct_size), link, du.from(0, units.begin)});
      sync_if_rows_are_owned();
    }
  }

  // Takes the gradient through the input mask, and stops it at a reset.
  void leave(Index t, Index count, Index live) {
    each_row(count, outputs, width, [&](Index i, Range columns) {
      if (W::is_reset(t, i)) {
        clear(dh[i], columns);
        W::clear_states(dc[i]);
      } else if (job.input_mask && i < live) {
        W::apply_mask(d_masked[i], d_masked[i], i, columns);
        add<T>(dh[i], d_masked[i], columns);
      }
    });
  }
};

}  // namespace
}  // namespace fastrnn::cpu
