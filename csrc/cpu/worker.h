// What the forward and backward passes of a recurrent layer share: who owns what, and the launch.
#pragma once

#include "cpu/gemm.h"
#include "cpu/interpreter.h"
#include "cpu/norm.h"
#include "cpu/plan.h"

namespace fastrnn::cpu {
namespace {

// A call's constants.
template <class T>
struct Layer {
  const Recurrence& job;
  const CellTable<T> cell = CellTable<T>::of(job.cell);
  const Index hidden = job.hidden, width = job.width;
  const Index gate_size = cell.gates * hidden, direct_size = cell.direct_gates * hidden;
  const Index recurrent_size = cell.recurrent_gates * hidden, c_size = cell.extra_states * hidden;
  const bool projected = job.weights[0].w_hr, norm = job.weights[0].gain_ih;
  const bool gemm_link = direct_size < recurrent_size, norm_link = norm && c_size && !cell.program;
  const bool bfloat16 = job.bfloat16;
  const Index norm_groups = cell.norm_split < cell.gates ? 2 : 1;
  Plan plan = {};
  Schedule schedule = {};
  void* shared = nullptr;  // Pass::shared_bytes(job) of scratch memory, for all teams

  Index workers() const { return job.directions * plan.slices * plan.members; }

  // The most columns of [0, size) that one member owns.
  Index most_owned(Index size) const {
    return min(size, ceil_div(ceil_div(size, kLine<T>), plan.members) * kLine<T>);
  }

  Index chunk_tokens() const { return min(plan.tokens, max(plan.sequences, plan.chunk)); }

  Range norm_group(Index group, Index size) const {
    const Index split = min(cell.norm_split * hidden, size);
    return group ? Range{split, size} : Range{0, split};
  }
};

// One member of a team. In a GEMM it owns some columns of every row. In pointwise work it owns the
// same, which needs no barrier in between; under layer norm it owns whole rows there instead.
template <class T>
class Worker : public Layer<T> {
 protected:
  static constexpr Index kAhead = 512;
  using Layer<T>::job, Layer<T>::plan, Layer<T>::schedule, Layer<T>::hidden, Layer<T>::width;

  Worker(const Layer<T>& layer, Index index)
      : Layer<T>(layer),
        member(index % plan.members),
        slice(index / plan.members % plan.slices),
        direction(index / plan.members / plan.slices),
        weights(job.weights[direction]),
        units(owned(hidden)),
        outputs(owned(width)) {}

  const Index member, slice, direction;
  const Weights& weights;
  const Range units, outputs;
  const Index rows_ahead = 1 + kAhead / max(job.layout.size, 1);
  Interpreter<T> interpreter;
  Barrier* barrier = nullptr;
  uint32_t arrivals = 0;
  const Index *order = nullptr, *length = nullptr;
  Index sequences = 0, steps = 0;

  void find_sequences() {
    order = schedule.order + schedule.begin[slice];
    length = schedule.length + schedule.begin[slice];
    sequences = schedule.begin[slice + 1] - schedule.begin[slice];
    steps = length[0];
  }

  Range owned(Index size) const { return share(size, member, plan.members, kLine<T>); }

  // From one gate to the next, in rows from owned_rows.
  Index block_stride(Index size) const { return this->norm ? size : this->most_owned(size); }

  // Rows of `blocks` times `size` columns, of which this member touches only those that it owns.
  // They lie apart from the others', or each core's prefetcher would take its neighbours' lines.
  Rows<T> owned_rows(Arena& team, Arena& own, Index count, Index size, Index blocks = 1) const {
    if (this->norm) return team.rows<T>(count, blocks * size);
    return own.rows<T>(count, blocks * block_stride(size)).from(0, -owned(size).begin);
  }

  // Calls visit(i, columns) for this member's pointwise share of `count` rows, given its columns
  // in a GEMM and their total.
  template <class Visit>
  FASTRNN_INLINE void each_row(Index count, Range columns, Index size, Visit visit) const {
    const Index first = this->norm ? member : 0, stride = this->norm ? plan.members : 1;
    if (this->norm) columns = {0, size};
    for (Index i = first; i < count; i += stride) visit(i, columns);
  }

  // Calls visit(block, offset) for each state in a row from owned_rows, with its offset in a dense
  // row.
  template <class Visit>
  FASTRNN_INLINE void each_state(T* row, Visit visit) const {
    for (Index k = 0; k < this->cell.extra_states; ++k)
      visit(row + k * block_stride(hidden), k * hidden);
  }

  // Between such rows and a tensor of the states beside h.
  void read_states(Rows<T> rows, const void* tensor) const {
    each_row(sequences, units, hidden, [&](Index i, Range columns) {
      const T* from = state(tensor, i, this->c_size);
      each_state(rows[i], [&](T* to, Index at) { copy<T>(to, offset(from, at), columns); });
    });
  }

  void write_states(void* tensor, Rows<T> rows) const {
    each_row(tensor ? sequences : 0, units, hidden, [&](Index i, Range columns) {
      T* to = state(tensor, i, this->c_size);
      each_state(rows[i], [&](T* from, Index at) { copy<T>(to + at, from, columns); });
    });
  }

  void clear_states(T* row) const {
    each_state(row, [&](T* block, Index) { clear(block, this->norm ? Range{0, hidden} : units); });
  }

  // Calls visit(columns) for this member's columns of the gates [first, last).
  template <class Visit>
  void each_block(Index first, Index last, Visit visit, bool joins = true) const {
    if (joins && plan.members == 1 && first < last)
      return visit(Range{first * hidden, last * hidden});
    for (Index g = first; g < last; ++g)
      visit(Range{g * hidden + units.begin, g * hidden + units.end});
  }

  void sync() {
    if (plan.members > 1) arrive_and_wait(*barrier, arrivals += plan.members);
  }

  // Between a GEMM and the pointwise work on its result.
  void sync_if_rows_are_owned() {
    if (this->norm) sync();
  }

  // The time of the forward pass's step number `step`.
  Index time(Index step) const { return direction ? steps - 1 - step : step; }

  // How many sequences are running at that step.
  Index running(Index step) const {
    if (step < 0 || step >= steps) return 0;
    const Index t = time(step);
    if (length[sequences - 1] > t) return sequences;
    Index low = 0, high = sequences - 1;
    while (low < high) {
      const Index middle = (low + high) / 2;
      length[middle] > t ? low = middle + 1 : high = middle;
    }
    return low;
  }

  Index row(Index t, Index i) const {
    return (job.batch_sizes ? schedule.first_row[t] : t * job.batch) + order[i];
  }

  const T* at(const Strided& tensor, Index t, Index i) const {
    const Index first = job.batch_sizes ? schedule.first_row[t] * tensor.inner : t * tensor.outer;
    return tensor.data ? static_cast<const T*>(tensor.data) + first + order[i] * tensor.inner
                       : nullptr;
  }

  // The helpers below return null for a tensor that is absent.
  static T* offset(const void* tensor, Index values) {
    return tensor ? const_cast<T*>(static_cast<const T*>(tensor)) + values : nullptr;
  }

  // In (directions, batch, size).
  T* state(const void* tensor, Index i, Index size) const {
    return offset(tensor, (direction * job.batch + order[i]) * size);
  }

  // In (rows, directions, size).
  T* result(const void* tensor, Index t, Index i, Index size) const {
    return offset(tensor, (row(t, i) * job.directions + direction) * size);
  }

  // The rows are in packed order, so that the pages of the padding are never touched.
  T* saved_row(const void* saved, Index t, Index i) const {
    const Index index = job.lengths ? schedule.first_row[t] + i * plan.slices + slice : row(t, i);
    return offset(saved, (direction * job.rows + index) * job.layout.size);
  }

  // Calls visit(t, i) for a row that comes soon after row i of `count`, if steps go by `stride`.
  // Short rows are done sooner than memory answers, so it is then further on.
  template <class Visit>
  FASTRNN_INLINE void look_ahead(Index step, Index stride, Index i, Index count,
                                 Visit visit) const {
    i += min(rows_ahead, count);
    if (i < count) return visit(time(step), i);
    step += stride, i -= count;
    if (step >= 0 && step < steps && time(step) < length[i]) visit(time(step), i);
  }

  bool is_reset(Index t, Index i) const {
    return job.resets && t + direction < length[i] && job.resets[row(t + direction, i)];
  }

  // `first` is 0 for h, and the width for c.
  Zone<T> zone(Index t, Index i, Index first) const {
    if (!job.zone_mask) return {nullptr, static_cast<T>(job.zoneout)};
    const Index size = width + this->c_size;
    return {job.zone_mask + (direction * job.rows + row(t, i)) * size + first, 0};
  }

  // to = from * the sequence's input mask
  void apply_mask(T* to, const T* from, Index i, Range columns) const {
    const T* mask = state(job.input_mask, i, width);
    for_vectors<T>(columns, [=](Index n, auto lanes) FASTRNN_LAMBDA {
      lanes.store(to + n, lanes.load(from + n) * lanes.load(mask + n));
    });
  }

  // Calls visit(t, i) for each step of padding.
  template <class Visit>
  void each_padding(Visit visit) const {
    if (!job.lengths) return;
    for (Index t = length[sequences - 1]; t < job.steps; ++t) {
      for (Index i = sequences - 1; i >= 0 && length[i] <= t; --i) visit(t, i);
    }
  }
};

// Plans a pass and runs it. A Pass is a Worker with carve(team, own), which takes its buffers from
// two arenas, and work(). finish(layer, make) runs at the end, while the buffers still stand.
template <class Pass, class T, class Job, class Finish>
void launch(const Job& job, bool backward, Storage storage, Finish finish) {
  Layer<T> layer{job};
  const Index syncs = (1 + layer.gemm_link + layer.projected) * (1 + layer.norm);
  const Index bytes[] = {sizeof(T), 2, 2, 4, 2, 1};
  // Members would each sum the gains' gradients over their own rows, in another order than one
  // does.
  const Workload work = {
      layer.cell.gates, layer.cell.recurrent_gates, kLanes<T>,        syncs,
      backward,         bytes[storage.format],      storage.frozen(), !(backward && layer.norm)};
  Plan& plan = layer.plan = make_plan(job, work, usable_threads(job.threads));
  for (bool alone = plan.threads > 1 && !threads_pay();; alone = true) {
    if (alone) plan = on_one_thread(plan, job, work);
    const Index teams = job.directions * plan.slices;
    Arena team_size, own_size;
    Pass(layer, job, 0).carve(team_size, own_size);
    Index* words;
    Barrier* barriers;
    char *team_blocks, *own_blocks;
    bool ran = false;
    const auto carve = [&](Arena& arena) {
      words = arena.take<Index>(schedule_words(job, plan));
      barriers = arena.take<Barrier>(teams);
      layer.shared = arena.take<char>(Pass::shared_bytes(job));
      team_blocks = arena.take<char>(teams * team_size.used);
      own_blocks = arena.take<char>(layer.workers() * own_size.used);
    };
    const auto make = [&](Index index) {
      Arena team{team_blocks + index / plan.members * team_size.used};
      Arena own{own_blocks + index * own_size.used};
      Pass pass(layer, job, index);
      pass.carve(team, own);
      return pass;
    };
    with_scratch(carve, [&] {
      layer.schedule = make_schedule(job, plan, words);
      for (Index team = 0; team < teams; ++team) barriers[team] = {};
      const auto task = [&](Index index) { make(index).work(barriers[index / plan.members]); };
      ran = parallel(plan.threads, layer.workers(), task, plan.members > 1);
      if (ran) finish(layer, make);
    });
    if (ran) return;
  }
}

}  // namespace
}  // namespace fastrnn::cpu
