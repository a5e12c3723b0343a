#include "cuda/recurrence/fused_backward.h"
#include "cuda/recurrence/launches.h"
#include "cuda/recurrence/phased_backward.h"

namespace fastrnn::cuda {

void run(const ScanBackward& job) { run_scan<FusedBackward, PhasedBackward>(job, true); }

}  // namespace fastrnn::cuda
