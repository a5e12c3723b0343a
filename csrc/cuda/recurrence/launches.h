#pragma once

#include "cuda/recurrence/held_group.h"
#include "cuda/recurrence/streamed_group.h"

namespace fastrnn::cuda {

// Runs one pass, given its two time loops.
template <template <class, class, class> class Fused, template <class> class Phased, class Job>
void run_scan(const Job& job) {
  constexpr bool kBackward = std::is_same_v<Job, ScanBackward>;
  const Plan& plan = job.plan;
  const int steps = job.layer.steps;
  const Launch shape = {plan.groups * job.layer.directions * plan.slices, plan.shared_bytes,
                        plan.slices > 1 && plan.algorithm != kStep};
  with_format(job.layer.dtype, [&](auto format) {
    using T = decltype(format);
    using Block = HeldGroup<T, 3, 4, false>;
    // Backward, a slice has few rows and a deep sum.
    using Linked =
        std::conditional_t<kBackward, HeldGroup<T, 2, 6, true>, HeldGroup<T, 3, 4, true>>;
    const auto plain = [&](auto form) {
      plan.algorithm == kBlock
          ? launch(job.queue, shape, Fused<T, Block, decltype(form)>{job, -1, steps})
          : launch(job.queue, shape, Fused<T, Linked, decltype(form)>{job, -1, steps});
    };
    const auto streamed = [&](int from, int to) {
      plan.vector == 4
          ? launch(job.queue, shape, Fused<T, StreamedGroup<T, 4>, AnyForm>{job, from, to})
          : launch(job.queue, shape, Fused<T, StreamedGroup<T, 1>, AnyForm>{job, from, to});
    };
    if (plan.plain) {
      return job.layer.cell_state ? plain(PlainForm<cells::Lstm>{})
                                  : plain(PlainForm<cells::Gru>{});
    }
    if (plan.algorithm == kPhased) return launch(job.queue, shape, Phased<T>{job});
    if (plan.algorithm == kGrid) return streamed(-1, steps);
    if (plan.algorithm == kBlock) {
      return launch(job.queue, shape, Fused<T, Block, AnyForm>{job, -1, steps});
    }
    for (int i = 0; i <= steps; ++i) {
      const int s = kBackward ? steps - 1 - i : i - 1;
      streamed(s, s + 1);
    }
  });
}

}  // namespace fastrnn::cuda
