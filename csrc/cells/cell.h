// What a cell is: the arithmetic of one hidden unit for one step, on any value type V (a SIMD
// vector on the CPU, a float in CUDA). Cells know nothing of memory or threads.
//
// A step runs
//
//   gate(x, r, c, keep)        x, r: the input and recurrent pre-activations, bias included
//   u = inner(keep, h)         in a cell with a cell state, u is the new cell state
//   u = link(u)                the kernel's part, across units: nothing, a layer norm or a GEMM
//   h = output(keep, u, h)
//
// and backward runs output_grad, the link's gradient and inner_grad, from `keep` and h alone.
// Both add to dh what reaches the previous h directly, and together they fill dx.
//
// A cell's constants:
//
//   gates         blocks of rows in W_ih and W_hh, in torch's order
//   direct_gates  how many of W_hh's blocks multiply h; if one is left, it is the link's GEMM
//   norm_split    layer norm treats gates [0, norm_split) and the rest as two groups
//   keeps         values per unit that gate() leaves for the other functions
//   cell_state    whether there is a cell state c; layer norm then is the link
//   additive      whether x and r only enter as their sum: dr equals dx, and is left unset
//
// The built-in cells are in generated.h. Users' cells are interpreted: see cpu/program.h.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FASTRNN_INLINE __device__ __forceinline__
#else
#define FASTRNN_INLINE inline __attribute__((always_inline))
#endif

namespace fastrnn::cells {

constexpr double kNormEpsilon = 1e-5;

// Each back end specialises this for its value types, with the static functions sigmoid and tanh.
template <class V>
struct Math;

// Python names a cell by its position in this list.
template <class... Cell>
struct List {
  static constexpr const char* names[] = {Cell::name...};

  // Calls visit(Cell{}) for the cell at `index`.
  template <class Visit>
  static void with(int64_t index, Visit visit) {
    ((index-- == 0 ? visit(Cell{}) : void()), ...);
  }
};

}  // namespace fastrnn::cells
