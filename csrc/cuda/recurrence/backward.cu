#include "cuda/recurrence/fused_backward.h"
#include "cuda/recurrence/launches.h"
#include "cuda/recurrence/phased_backward.h"

namespace fastrnn::cuda {

void run(const ScanBackward& job) {
  prepare(job, true);
  run_scan<FusedBackward, PhasedBackward>(job);
}

}  // namespace fastrnn::cuda
