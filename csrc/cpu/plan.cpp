#include "cpu/plan.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/runtime.h"

namespace fastrnn::cpu {
namespace {

// Rough costs, in cycles. Only their ratios matter.
constexpr double kWakePool = 40000;
constexpr double kBarrier = 300, kBarrierPerMember = 30;
constexpr double kGateVector = 20;  // one gate's pointwise work, for a vector of units
constexpr double kL2Rate = 28, kL3Rate = 14, kOtherCoreRate = 8;  // bytes a cycle

constexpr double kCopiedWeightsLimit = 64 << 20;  // bytes: each slice packs the weights again

Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// The time that one member of a team takes.
double cycles(const Recurrence& job, const Workload& work, Index slices, Index members,
              Index tokens) {
  const Index line = kLineBytes / job.value_bytes;
  const double units = std::min(job.hidden, ceil_div(ceil_div(job.hidden, line), members) * line);
  const double rows =
      std::max(1.0, double(tokens) * ceil_div(job.batch, slices) / (double(job.batch) * job.steps));
  const double columns = work.gates * units,
               multiplies = 2.0 * work.lanes * (work.frozen ? 4 / work.weight_bytes : 1);
  const double depth = double(job.width) * work.recurrent_gates / work.gates;  // for each column
  const double w_hh_bytes = columns * depth * work.weight_bytes;
  const double reading = w_hh_bytes / (w_hh_bytes < 0.8 * l2_bytes() ? kL2Rate : kL3Rate);
  const double others = work.backward ? 2 * job.input + depth : job.input;
  double step = std::max(rows * columns * depth / multiplies, reading) +
                rows * columns * (others / multiplies + kGateVector / work.lanes);
  if (members > 1) {
    const double shared =
        work.backward ? std::max(work.gates, work.recurrent_gates) * job.hidden : job.width;
    step += work.barriers * (kBarrier + kBarrierPerMember * members) +
            rows * shared * job.value_bytes / kOtherCoreRate;
  }
  const double passes = work.backward && slices > 1 ? 3 : 1;  // packing, and adding up the slices
  return job.steps * step + passes * columns * (job.input + depth) * work.weight_bytes / kL3Rate;
}

}  // namespace

Plan make_plan(const Recurrence& job, const Workload& work, Index threads) {
  const Index tokens =
      job.lengths ? std::accumulate(job.lengths, job.lengths + job.batch, Index{0}) : job.rows;
  const double weight_bytes = double(job.directions) * job.hidden * job.value_bytes *
                              (work.gates * job.input + work.recurrent_gates * job.width);
  const Index most_slices =
      work.frozen ? job.batch : std::clamp<Index>(kCopiedWeightsLimit / weight_bytes, 1, job.batch);
  const Index most_members =
      work.splits_units ? ceil_div(job.hidden * job.value_bytes, kLineBytes) : 1;
  const Index per_direction = threads / job.directions;

  Plan plan{1, 1, 1, 0, 0, 0, 0};
  double best = job.directions * cycles(job, work, 1, 1, tokens);
  for (Index members = 1; members <= std::min(per_direction, most_members); ++members) {
    const Index slices = std::min(per_direction / members, most_slices);
    const double cost = kWakePool + cycles(job, work, slices, members, tokens);
    if (cost < best) {
      best = cost;
      plan = {threads, slices, members, 0, 0, 0, 0};
    }
  }
  plan.sequences = ceil_div(job.batch, plan.slices);
  plan.uses = plan.tokens = std::min(tokens, plan.sequences * job.steps);
  // Steps are taken in chunks, so that the products which need no recurrence are large enough to
  // be efficient, yet small enough to stay in the cache. Weights that outgrow the cache are fetched
  // again for each chunk, and so want longer ones.
  const double own_bytes =
      weight_bytes * work.weight_bytes / (job.directions * plan.members * job.value_bytes);
  plan.chunk = own_bytes <= l2_bytes() ? 96 : 256;
  return plan;
}

Plan on_one_thread(Plan plan, const Recurrence& job, const Workload& work) {
  plan.threads = plan.members = 1;
  if (work.backward) return plan;
  plan.tokens *= plan.slices, plan.sequences = job.batch, plan.slices = 1;
  return plan;
}

Index schedule_words(const Recurrence& job, const Plan& plan) {
  return plan.slices + 1 + 2 * job.batch + (job.batch_sizes || job.lengths ? job.steps : 0);
}

Schedule make_schedule(const Recurrence& job, const Plan& plan, Index* words) {
  const Index batch = job.batch, slices = plan.slices;
  Schedule schedule{words + 2 * batch, words, words + batch, nullptr};
  for (Index s = 0; s <= slices; ++s) {
    schedule.begin[s] = s * (batch / slices) + std::min(s, batch % slices);
  }
  if (!job.lengths && !job.batch_sizes) {
    std::iota(schedule.order, schedule.order + batch, 0);
    std::fill_n(schedule.length, batch, job.steps);
    return schedule;
  }

  schedule.first_row = schedule.begin + slices + 1;
  std::vector<Index> lengths(batch), longest_first(batch);
  std::iota(longest_first.begin(), longest_first.end(), 0);
  if (job.lengths) {
    std::copy_n(job.lengths, batch, lengths.begin());
    std::stable_sort(longest_first.begin(), longest_first.end(),
                     [&](Index a, Index b) { return lengths[a] > lengths[b]; });
    for (Index t = 0, row = 0, running = batch; t < job.steps; ++t, row += running) {
      while (running && lengths[longest_first[running - 1]] <= t) --running;
      schedule.first_row[t] = row;
    }
  } else {
    for (Index t = 0, row = 0; t < job.steps; row += job.batch_sizes[t++]) {
      schedule.first_row[t] = row;
      const Index next = t + 1 < job.steps ? job.batch_sizes[t + 1] : 0;
      std::fill(lengths.begin() + next, lengths.begin() + job.batch_sizes[t], t + 1);
    }
  }
  for (Index i = 0; i < batch; ++i) {  // dealt like cards, so that slices get equal work
    const Index place = schedule.begin[i % slices] + i / slices;
    schedule.order[place] = longest_first[i];
    schedule.length[place] = lengths[longest_first[i]];
  }
  return schedule;
}

}  // namespace fastrnn::cpu
