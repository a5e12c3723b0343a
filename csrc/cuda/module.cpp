#include "binding.h"
#include "cuda/jobs.h"

namespace {

namespace py = pybind11;
using namespace fastrnn::cuda;

struct BeforeForward : ScanForward {};
void run(const BeforeForward& job) { prepare(job, false); }

template <class Job>
void call(const py::tuple& fields) {
  const Job job = fastrnn::unpack<Job>(fields);
  py::gil_scoped_release released;  // a launch blocks while the stream's queue is full
  run(job);
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.attr("CELLS") = fastrnn::cell_indices();
  module.def("limits", [](int64_t device, uintptr_t stream, int64_t most) {
    const Limits found = limits({device, reinterpret_cast<void*>(stream)}, most);
    return py::make_tuple(found.resident_blocks, found.shared_bytes);
  });
  module.def("prepare_forward", call<BeforeForward>);
  module.def("direct_forward", call<DirectStep>);
  module.def("scan_forward", call<ScanForward>);
  module.def("scan_backward", call<ScanBackward>);
  module.def("pooling_forward", call<PoolingForward>);
  module.def("pooling_backward", call<PoolingBackward>);
  module.def("manhattan_forward", call<ManhattanForward>);
  module.def("manhattan_backward", call<ManhattanBackward>);
}
