#include "cuda/recurrence/fused_forward.h"
#include "cuda/recurrence/launches.h"
#include "cuda/recurrence/phased_forward.h"

namespace fastrnn::cuda {

void run(const ScanForward& job) { run_scan<FusedForward, PhasedForward>(job); }

}  // namespace fastrnn::cuda
