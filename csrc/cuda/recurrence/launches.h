#pragma once

#include "cuda/recurrence/block_groups.h"

namespace fastrnn::cuda {

// Packs the weights and zeroes the counters; prepare.cu has it.
void prepare(const Scan& scan, bool backward);

// Runs one pass, given its two time loops.
template <template <class, class> class Fused, template <class> class Phased, class Job>
void run_scan(const Job& job, bool backward) {
  const Plan& plan = job.plan;
  const int steps = job.layer.steps;
  const Launch shape = {plan.groups * job.layer.directions * plan.slices, plan.shared_bytes,
                        plan.slices > 1 && plan.algorithm != kStep};
  prepare(job, backward);
  with_format(job.layer.dtype, [&](auto format) {
    using T = decltype(format);
    const auto fused = [&](int from, int to) {
      if (plan.algorithm == kBlock) {
        launch(job.queue, shape, Fused<T, OneBlock<T>>{job, from, to});
      } else if (plan.vector == 4) {
        launch(job.queue, shape, Fused<T, ManyBlocks<T, 4>>{job, from, to});
      } else {
        launch(job.queue, shape, Fused<T, ManyBlocks<T, 1>>{job, from, to});
      }
    };
    if (plan.algorithm == kPhased) return launch(job.queue, shape, Phased<T>{job});
    if (plan.algorithm != kStep) return fused(-1, steps);
    for (int i = 0; i <= steps; ++i) {
      const int s = backward ? steps - 1 - i : i - 1;
      fused(s, s + 1);
    }
  });
}

}  // namespace fastrnn::cuda
