// The Python module, and the run-time choice of instruction set.
#include <pybind11/pybind11.h>

#include <atomic>
#include <string>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "binding.h"
#include "cpu/direct.h"

namespace py = pybind11;

namespace fastrnn::cpu {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  bool bfloat16 = false;
};

#if defined(__x86_64__)
// Only AMD's processors run the bfloat16 dot product at the rate of a float32 multiply-add.
[[maybe_unused]] bool has_fast_bfloat16() {
  unsigned eax, ebx, ecx, edx;
  return __builtin_cpu_is("amd") && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 5;
}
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
    if (has_fast_bfloat16()) sets.push_back({"avx512-bf16", &avx512_kernels, true});
    sets.push_back({"avx512", &avx512_kernels});
  }
#endif
  if (avx2) sets.push_back({"avx2", &avx2_kernels});
  sets.push_back({"sse2", &baseline_kernels});
#elif defined(__aarch64__)
  sets.push_back({"neon", &baseline_kernels});
#else
  sets.push_back({"generic", &baseline_kernels});
#endif
  return sets;
}

const std::vector<InstructionSet> supported = detect();
std::atomic<const InstructionSet*> chosen = supported.data();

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
    const InstructionSet* set = chosen;
    Job job = unpack<Job>(fields);
    job.bfloat16 &= set->bfloat16;
    const py::gil_scoped_release release;
    (set->kernels->*kernel)(job);
  });
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  py::list names;
  for (const InstructionSet& set : supported) names.append(set.name);
  module.attr("instruction_sets") = py::tuple(names);
  module.attr("cells") = cell_indices();
  module.def("instruction_set", [] { return chosen.load()->name; });
  module.def("use_instruction_set", choose);
  module.def("multiply_adds", [](Index threads, Index rounds) {
    return chosen.load()->kernels->multiply_adds(threads, rounds);
  });
  module.def("infer", [reader = TensorReader()](Index cell, Index layers, Index directions,
                                                bool bias, bool projected, bool batch_first,
                                                Index threads, py::handle x, py::handle hx,
                                                const py::list& weights) {
    const DirectCall::Form form{cell, layers, directions, bias, projected, batch_first, threads};
    return DirectCall(reader, form, x).run(*chosen.load()->kernels, hx, weights);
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
