// The Python module, and the run-time choice of instruction set.
#include <pybind11/pybind11.h>

#include <atomic>
#include <string>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include "binding.h"
#include "cpu/direct.h"
#include "cpu/runtime.h"

namespace py = pybind11;

namespace fastrnn::cpu {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  bool bfloat16 = false, dot_products = false;
};

#if defined(__x86_64__)
// Only AMD's processors run the bfloat16 dot product at the rate of a float32 multiply-add.
[[maybe_unused]] bool has_fast_bfloat16() {
  unsigned eax, ebx, ecx, edx;
  return __builtin_cpu_is("amd") && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 5;
}

bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
}
#elif defined(__aarch64__) && defined(__linux__)
bool has_dot_products() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__)
bool has_dot_products() { return true; }  // as all of Apple's have
#endif

// What this processor can run, best first.
std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef FASTRNN_EMULATE_AVX512
  if (avx2) sets.push_back({"avx512-emulated", &avx512_kernels, true});
#else
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    const bool vnni = __builtin_cpu_supports("avx512vnni");
    if (has_fast_bfloat16()) sets.push_back({"avx512-bf16", &avx512_kernels, true, vnni});
    sets.push_back({"avx512", &avx512_kernels, false, vnni});
  }
#endif
  if (avx2) sets.push_back({"avx2", &avx2_kernels, false, has_avx_vnni()});
  sets.push_back({"sse2", &baseline_kernels});
#elif defined(__aarch64__)
  sets.push_back({"neon", &baseline_kernels, false, has_dot_products()});
#else
  sets.push_back({"generic", &baseline_kernels});
#endif
  return sets;
}

const std::vector<InstructionSet> supported = detect();
std::atomic<const InstructionSet*> chosen = supported.data();

std::atomic<bool> dot_products_wanted = true;

// Fits a job to the processor, and returns the kernels for it.
const Kernels& fit(Header& job) {
  const InstructionSet* set = chosen;
  job.bfloat16 &= set->bfloat16;
  job.dot_products = set->dot_products && dot_products_wanted;
  return *set->kernels;
}

void choose(const std::string& name) {
  for (const InstructionSet& set : supported) {
    if (name == set.name) {
      chosen = &set;
      return;
    }
  }
  throw py::value_error("this processor cannot run the instruction set '" + name + "'");
}

template <class Job>
void bind(py::module_& module, const char* name, void (*Kernels::*kernel)(const Job&)) {
  module.def(name, [kernel](const py::tuple& fields) {
    Job job = unpack<Job>(fields);
    const Kernels& kernels = fit(job);
    const py::gil_scoped_release release;
    (kernels.*kernel)(job);
  });
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  py::list names;
  for (const InstructionSet& set : supported) names.append(set.name);
  module.attr("instruction_sets") = py::tuple(names);
  module.attr("cells") = cell_indices();
#define FASTRNN_NAME(name) #name,
  py::list operations;
  for (const char* name : {FASTRNN_OPERATIONS(FASTRNN_NAME)}) operations.append(name);
  module.attr("operations") = operations;
  module.def("instruction_set", [] { return chosen.load()->name; });
  module.def("use_instruction_set", choose);
  module.def("use_dot_products", [](bool wanted) { dot_products_wanted = wanted; });
  module.def("rest_threads", rest_threads);
  module.def("multiply_adds", [](Index threads, Index rounds) {
    return chosen.load()->kernels->multiply_adds(threads, rounds);
  });
  using Form = DirectCall::Form;
  static const TensorReader reader;
  module.def("infer", [](Index cell, Index layers, Index directions, bool bias, bool projected,
                         bool batch_first, Index threads, py::handle x, py::handle hx,
                         const py::list& weights, py::handle lengths) {
    const Form form{cell, layers, directions, bias, projected, batch_first, threads};
    return DirectCall(reader, form, fit, x).infer(hx, weights, lengths);
  });
  module.def("infer_frozen", [](const py::bytes& description, bool batch_first, Index threads,
                                py::handle x, py::handle hx, py::handle words, py::handle lengths) {
    const auto* layer =
        reinterpret_cast<const DirectCall::Frozen*>(PyBytes_AS_STRING(description.ptr()));
    const Form form{layer->cell, layer->layers, layer->directions, false, false,
                    batch_first, threads};
    return DirectCall(reader, form, fit, x).infer_frozen(hx, *layer, words, lengths);
  });
  module.def("step_forward", [](Index cell, const py::tuple& layout, bool bias, Index threads,
                                py::handle x, py::handle hx, const py::list& weights) {
    const Form form{cell, 0, 1, bias, false, false, threads};
    return DirectCall(reader, form, fit, x).step_forward(hx, weights, unpack<SavedLayout>(layout));
  });
  module.def("step_backward", [](Index cell, const py::tuple& layout, bool bias, Index threads,
                                 py::handle x, const py::list& weights, py::handle saved,
                                 const py::tuple& d_states, const py::tuple& needs) {
    const Form form{cell, 0, 1, bias, false, false, threads};
    return DirectCall(reader, form, fit, x)
        .step_backward(weights, unpack<SavedLayout>(layout), saved, d_states, needs);
  });
  bind(module, "recurrence_forward", &Kernels::recurrence_forward);
  bind(module, "recurrence_backward", &Kernels::recurrence_backward);
  bind(module, "pooling_forward", &Kernels::pooling_forward);
  bind(module, "pooling_backward", &Kernels::pooling_backward);
  bind(module, "manhattan_forward", &Kernels::manhattan_forward);
  bind(module, "manhattan_backward", &Kernels::manhattan_backward);
  bind(module, "all_pairs_forward", &Kernels::all_pairs_forward);
  bind(module, "all_pairs_backward", &Kernels::all_pairs_backward);
}

}  // namespace fastrnn::cpu
