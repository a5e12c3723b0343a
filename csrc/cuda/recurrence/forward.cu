#include "cuda/recurrence/fused_forward.h"
#include "cuda/recurrence/launches.h"
#include "cuda/recurrence/phased_forward.h"

namespace fastrnn::cuda {

void run(const ScanForward& job) { run_scan<FusedForward, PhasedForward>(job, false); }

// All kernels have the same threads and cap on registers, so one speaks for the rest.
Limits limits(int64_t device) { return limits_of<FusedForward<Half, ManyBlocks<Half, 4>>>(device); }

}  // namespace fastrnn::cuda
