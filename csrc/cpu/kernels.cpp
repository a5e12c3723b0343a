// Compiled once for each instruction set. The headers below keep everything in an unnamed namespace
// and use no standard templates, or the linker could merge wider code into the baseline's.
#include "cpu/all_pairs.h"
#include "cpu/manhattan.h"
#include "cpu/peak.h"
#include "cpu/pooling.h"
#include "cpu/recurrence_backward.h"
#include "cpu/recurrence_forward.h"

namespace fastrnn::cpu {
namespace {

template <template <class> class Kernel, class Job>
void by_type(const Job& job) {
  job.value_bytes == 4 ? Kernel<float>::run(job) : Kernel<double>::run(job);
}

}  // namespace

const Kernels FASTRNN_KERNELS = {
    by_type<ForwardWorker>,  by_type<BackwardWorker>,  by_type<PoolingKernel>,
    by_type<PoolingKernel>,  by_type<ManhattanKernel>, by_type<ManhattanKernel>,
    by_type<AllPairsKernel>, by_type<AllPairsKernel>,  multiply_adds,
};

}  // namespace fastrnn::cpu
