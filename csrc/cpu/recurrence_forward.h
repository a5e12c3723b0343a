// The forward time loop, for every cell and option.
#pragma once

#include "cpu/worker.h"

namespace fastrnn::cpu {
namespace {

template <class T>
class ForwardWorker : Worker<T> {
  using W = Worker<T>;
  using W::cell, W::plan, W::hidden, W::width, W::direct_size, W::norm, W::projected;
  using W::weights, W::units, W::outputs, W::offset, W::each_row, W::sync,
      W::sync_if_rows_are_owned;

 public:
  static void run(const RecurrenceForward& job) {
    will_fill(job.saved, job.directions * job.rows * job.layout.size * sizeof(T));
    will_fill(job.out, job.directions * job.rows * job.width * sizeof(T));
    launch<ForwardWorker, T>(job, false, storage_of(job), [](const auto&, const auto&) {});
  }

  static Storage storage_of(const RecurrenceForward& job) {
    return {job.format, bool(job.format == kFrozenInt8 ? job.dot_products : job.bfloat16)};
  }

  static Index shared_bytes(const RecurrenceForward&) { return 0; }

  ForwardWorker(const Layer<T>& layer, const RecurrenceForward& job, Index index)
      : W(layer, index), job(job) {}

  void carve(Arena& team, Arena& own) {
    const Index count = plan.sequences;
    h = W::owned_rows(team, own, count, width);
    c = W::owned_rows(team, own, count, hidden, cell.extra_states);
    // One member may be a step ahead of another, so what all of them read has two copies.
    for (Rows<T>& copy : h_in) copy = copies_h ? team.rows<T>(count, width) : h;
    x_gates = W::owned_rows(team, own, capacity, hidden, cell.gates);
    r_gates = W::owned_rows(team, own, count, hidden, cell.recurrent_gates);
    u = W::gemm_link || projected ? team.rows<T>(count, hidden)
                                  : W::owned_rows(team, own, count, hidden);
    new_h = team.rows<T>(mixes_h * count, width);
    // Without a link, a row is finished before the next is begun.
    keeps = linked ? team.rows<T>(!job.saved * count, cell.keeps * hidden)
                   : Rows<T>{own.take<T>(cell.keeps * hidden), 0};
    x_rows = own.take<const T*>(capacity);
    const Index encoded_size = storage.encoded_size(max(job.input, max(hidden, width)));
    encoded = own.rows<T>(encoded_size ? max(capacity, count) : 0, encoded_size);
    wide_biases = own.take<T>(narrow * (W::gate_size + W::recurrent_size));
    const Index columns = round_up(W::most_owned(hidden), kPanel<T>);
    ih_buffer = own.take<T>(ih_form.buffer_size(cell.gates * columns));
    hh_buffer = own.take<T>(hh_form.buffer_size(cell.recurrent_gates * columns));
    hr_buffer = own.take<T>(projected * hr_form.buffer_size(W::most_owned(width)));
    W::interpreter.carve(cell.program, own);
  }

  void work(Barrier& barrier) {
    W::barrier = &barrier;
    W::find_sequences();
    W::interpreter.start(hidden, gate_stride, weights.gain_c, nullptr);
    b_ih = bias(weights.b_ih, wide_biases, W::gate_size);
    b_hh = bias(weights.b_hh, wide_biases + W::gate_size, W::recurrent_size);
    ih = prepare(ih_form, weights.w_ih, 0, cell.gates, ih_buffer);
    hh = prepare(hh_form, weights.w_hh, 0, cell.direct_gates, hh_buffer);
    link = prepare(hh_form, weights.w_hh, cell.direct_gates, cell.recurrent_gates, hh_buffer);
    if (projected) hr = hr_form.prepare(weights.w_hr, outputs, hr_buffer);
    each_row(W::sequences, outputs, width,
             [&](Index i, Range columns) { copy<T>(h[i], W::state(job.h0, i, width), columns); });
    W::read_states(c, job.c0);

    for (Index step = 0; step < W::steps;) {
      const Index end = project_input(step);
      for (Index token = 0; step < end; ++step) token += advance(step, x_gates.from(token));
    }

    each_row(W::sequences, outputs, width,
             [&](Index i, Range columns) { copy<T>(W::state(job.h_n, i, width), h[i], columns); });
    W::write_states(job.c_n, c);
    W::each_padding([&](Index t, Index i) {
      clear(W::result(job.out, t, i, width), outputs);
      for (Index at = 0; job.cells && at < W::c_size; at += hidden) {
        clear(W::result(job.cells, t, i, W::c_size) + at, units);
      }
    });
  }

 private:
  // This member's rows of a weight matrix: up to one block for each gate.
  struct Blocks {
    Index count = 0;
    Index first_row[kMostGates], first_column[kMostGates];  // of the matrix, and of the product
    Operand<T> operands[kMostGates];
  };

  const RecurrenceForward& job;
  const Index capacity = W::chunk_tokens(), gate_stride = W::block_stride(hidden);
  const bool linked = W::gemm_link || W::norm_link;
  const bool copies_h = plan.members > 1 || job.input_mask;
  const bool mixes_h = projected || job.zone_mask || job.zoneout;
  const Storage storage = storage_of(job);
  const bool narrow = job.format == kHalf || job.format == kBfloat;
  const TransposedWeights<T> ih_form{job.input, hidden, plan.uses, W::bfloat16, storage};
  const TransposedWeights<T> hh_form{width, hidden, plan.uses, W::bfloat16, storage};
  const TransposedWeights<T> hr_form{hidden, width, plan.uses, W::bfloat16, storage};
  // A W_hh that outgrows the cache is read from its two ends in turn, so that a part is still
  // there.
  const bool turns = cell.recurrent_gates * units.size() * storage.words(width) * Index(sizeof(T)) >
                     l2_bytes() / 2;
  const T *b_ih, *b_hh;
  T* wide_biases;
  Rows<T> encoded, h, c, h_in[2], x_gates, r_gates, u, new_h, keeps;
  const T** x_rows;
  T *ih_buffer, *hh_buffer, *hr_buffer;
  Blocks ih, hh, link;
  Operand<T> hr;

  Blocks prepare(TransposedWeights<T> form, const void* matrix, Index first_gate, Index last_gate,
                 T*& buffer) const {
    Blocks blocks;
    W::each_block(
        first_gate, last_gate,
        [&](Range columns) {
          blocks.first_row[blocks.count] = columns.begin;
          blocks.first_column[blocks.count] = columns.begin / hidden * gate_stride + units.begin;
          blocks.operands[blocks.count++] = form.prepare(matrix, columns, buffer);
          buffer += form.buffer_size(columns.size());
        },
        !storage.frozen() || hidden % kFrozenPanel == 0);
    return blocks;
  }

  const T* bias(const void* given, T* room, Index size) const {
    if (!given || !narrow) return static_cast<const T*>(given);
    with_source<T>(job.format, [&](auto from) {
      const auto* values = static_cast<const typename decltype(from)::Value*>(given);
      for_vectors<T>({0, size}, [&](Index i, auto lanes) FASTRNN_LAMBDA {
        lanes.store(room + i, decltype(from)::load(lanes, values + i));
      });
    });
    return room;
  }

  Rows<const T> encode(Rows<const T> in, Index rows, Index depth,
                       [[maybe_unused]] const T* factors = nullptr) const {
    if constexpr (sizeof(T) == 4) return storage.encode(in, rows, depth, encoded, factors);
    return in;
  }

  // Layer norm adds the bias later. Rows of `in` from `live` on are known to be zero.
  void multiply_blocks(const Blocks& blocks, Index rows, Index live, Rows<const T> in,
                       const void* bias, Rows<T> out, bool backwards = false) const {
    for (Index n = 0; n < blocks.count; ++n) {
      const Index i = backwards ? blocks.count - 1 - n : n, column = blocks.first_column[i];
      const T* start = norm ? nullptr : offset(bias, blocks.first_row[i]);
      multiply<T>({live, in, blocks.operands[i], out.from(0, column), {start}, 1, backwards});
      for (Index row = live; row < rows; ++row) {
        copy(out[row] + column, start, {0, blocks.operands[i].columns});
      }
    }
  }

  // Multiplies the input of as many steps as fit in a chunk, and returns the step after them.
  Index project_input(Index step) {
    Index tokens = 0;
    for (Index count; step < W::steps && tokens + (count = W::running(step)) <= capacity; ++step) {
      for (Index i = 0; i < count; ++i) x_rows[tokens++] = W::at(job.x, W::time(step), i);
    }
    sync_if_rows_are_owned();
    const T* factors = job.format == kFrozenInt8
                           ? offset(weights.w_ih, -round_up(job.input, kFrozenPanel))
                           : nullptr;
    const Rows<const T> x = encode({nullptr, 0, x_rows}, tokens, job.input, factors);
    multiply_blocks(ih, tokens, tokens, x, b_ih, x_gates);
    return step;
  }

  // Runs one step, and returns the number of sequences in it.
  Index advance(Index step, Rows<T> x) {
    const Index t = W::time(step), count = W::running(step);
    const Rows<T> in = h_in[step % 2];
    if (job.resets || (job.saved && projected) || copies_h) enter(t, count, in);
    sync();
    const Index live = job.h0 ? count : min(count, W::running(step - 1));
    if (hh.count)
      multiply_blocks(hh, count, live, encode(in, live, width), b_hh, r_gates, turns && step % 2);
    sync_if_rows_are_owned();

    each_row(count, units, hidden, [&](Index i, Range columns) FASTRNN_LAMBDA {
      ForwardRow<T> row = view(t, i, x);
      if (job.saved) {
        W::look_ahead(step, 1, i, count, [&](Index later, Index j) FASTRNN_LAMBDA {
          row.next_keep = W::saved_row(job.saved, later, j);
          row.next_out = projected ? nullptr : W::result(job.out, later, j, width);
        });
      }
      if (job.saved && !projected) copy<T>(row.keep + job.layout.h, h[i], columns);
      if (norm) normalise_gates(t, i, x[i]);
      cell.program ? W::interpreter.step(row, columns) : cell.open(row, columns);
      if (T* to = job.cells ? W::result(job.cells, t, i, W::c_size) : nullptr) {
        W::each_state(c[i], [&](T* from, Index at) { copy<T>(to + at, from, columns); });
      }
      if (!linked && !cell.program) cell.close(row, columns);
      if (W::gemm_link && job.input_mask) W::apply_mask(u[i], u[i], i, columns);
    });
    if (linked) cross_link(t, count, x);
    if (projected) {
      sync();
      multiply<T>({count, encode(u, count, hidden), hr, new_h.from(0, outputs.begin)});
      sync_if_rows_are_owned();
    }
    if (mixes_h) leave(t, count);
    return count;
  }

  FASTRNN_INLINE ForwardRow<T> view(Index t, Index i, Rows<T> x) const {
    T* keep = job.saved ? W::saved_row(job.saved, t, i) : keeps[i];
    T* to = projected ? u[i] : mixes_h ? new_h[i] : h[i];
    T* out = mixes_h || !job.out ? nullptr : W::result(job.out, t, i, width);
    return {hidden, gate_stride, x[i],    r_gates[i], projected ? nullptr : h[i], c[i],
            keep,   u[i],        nullptr, nullptr,    W::zone(t, i, width),       to,
            out};
  }

  // Resets the state, and makes the recurrent input of it. A projected h is saved here.
  void enter(Index t, Index count, Rows<T> in) {
    each_row(count, outputs, width, [&](Index i, Range columns) {
      if (W::is_reset(t, i)) {
        clear(h[i], columns);
        W::clear_states(c[i]);
      }
      if (job.saved && projected)
        copy<T>(W::saved_row(job.saved, t, i) + job.layout.h, h[i], columns);
      if (job.input_mask) {
        W::apply_mask(in[i], h[i], i, columns);
      } else if (copies_h) {
        copy<T>(in[i], h[i], columns);
      }
    });
  }

  void normalise_part(Index t, Index i, T* values, Range range, const void* gain, const void* bias,
                      Index hat, Index scale) const {
    T* saved = W::saved_row(job.saved, t, i);
    normalise<T>(values, range, offset(gain, 0), offset(bias, 0), offset(saved, hat),
                 offset(saved, job.layout.scales + scale));
  }

  void normalise_recurrent(Index t, Index i, Index group) const {
    normalise_part(t, i, r_gates[i], W::norm_group(group, W::recurrent_size), weights.gain_hh, b_hh,
                   job.layout.r_hat, W::norm_groups + group);
  }

  void normalise_gates(Index t, Index i, T* x) const {
    for (Index group = 0; group < W::norm_groups; ++group) {
      const Range range = W::norm_group(group, W::gate_size);
      normalise_part(t, i, x, range, weights.gain_ih, b_ih, job.layout.x_hat, group);
      if (range.begin < direct_size) normalise_recurrent(t, i, group);
    }
  }

  void cross_link(Index t, Index count, Rows<T> x) {
    if (W::gemm_link) {
      sync();
      multiply_blocks(link, count, count, encode(u, count, hidden), b_hh, r_gates);
      sync_if_rows_are_owned();
    }
    each_row(count, units, hidden, [&](Index i, Range columns) {
      ForwardRow<T> row = view(t, i, x);
      if (W::gemm_link) {
        if (norm) normalise_recurrent(t, i, 1);
        row.u = r_gates[i] + cell.direct_gates * gate_stride;
      } else {
        normalise_part(t, i, u[i], columns, weights.gain_c, weights.bias_c, job.layout.u_hat,
                       2 * W::norm_groups);
      }
      if (job.saved) copy<T>(row.keep + job.layout.u, row.u, columns);
      cell.close(row, columns);
    });
  }

  // Makes the state and the output of a new h that was projected or is subject to zoneout.
  void leave(Index t, Index count) {
    each_row(count, outputs, width, [&](Index i, Range columns) {
      const Zone<T> zone = W::zone(t, i, 0);
      T *state = h[i], *out = W::result(job.out, t, i, width);
      const T* fresh = new_h[i];
      for_vectors<T>(columns, [=](Index n, auto lanes) FASTRNN_LAMBDA {
        Vector<T> value = lanes.load(fresh + n);
        if (zone.on()) value = zone.mix(lanes, n, lanes.load(state + n), value);
        lanes.store(state + n, value);
        if (out) lanes.store(out + n, value);
      });
    });
  }
};

}  // namespace
}  // namespace fastrnn::cpu
