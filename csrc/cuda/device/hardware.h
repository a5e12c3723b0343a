// Every hardware instruction and runtime call. tests/backends/gpu/cuda/host/hardware.h stands in
// for it on the host.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cells/cell.h"
#include "cuda/types.h"

namespace fastrnn::cuda {

FASTRNN_INLINE int thread() { return threadIdx.x; }
FASTRNN_INLINE int block() { return blockIdx.x; }
FASTRNN_INLINE int blocks() { return gridDim.x; }
FASTRNN_INLINE void sync_block() { __syncthreads(); }
FASTRNN_INLINE float shuffle_xor(float x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }

FASTRNN_INLINE char* shared_memory() {
  extern __shared__ Words memory[];
  return reinterpret_cast<char*>(memory);
}

// Returns x, but hides that from the compiler, which would otherwise lift all that depends on it
// out of a time loop and run out of registers.
FASTRNN_INLINE int afresh(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Ends the launch with an error, which the next call into CUDA reports.
FASTRNN_INLINE void fail() { __trap(); }

// How often to look at a counter before giving up. A look is a trip to L2, so this is seconds.
constexpr uint32_t kMostLooks = 1u << 25;

// Adds one, and releases all writes that a block barrier has ordered before this call.
FASTRNN_INLINE void signal(uint32_t* counter) {
  asm volatile("fence.acq_rel.gpu; red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(counter)
               : "memory");
}

FASTRNN_INLINE uint32_t observe(const uint32_t* counter) {
  uint32_t count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// For global memory that other blocks write.
FASTRNN_INLINE float load_past_l1(const float* from) {
  float x;
  asm volatile("ld.global.cg.f32 %0, [%1];" : "=f"(x) : "l"(from) : "memory");
  return x;
}
FASTRNN_INLINE Words load_past_l1(const Words* from) {
  Words x;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3])
               : "l"(from)
               : "memory");
  return x;
}

FASTRNN_INLINE float as_float(uint32_t bits) { return __uint_as_float(bits); }
FASTRNN_INLINE uint32_t as_bits(float x) { return __float_as_uint(x); }

FASTRNN_INLINE float widen(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
FASTRNN_INLINE void convert(float x, Half& to) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
}
FASTRNN_INLINE void convert(float x, BFloat& to) {
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
}
FASTRNN_INLINE uint32_t round_tf32(float x) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// Each is good to about two units in the last place.
FASTRNN_INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FASTRNN_INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FASTRNN_INLINE float reciprocal_root(float x) { return rsqrtf(x); }

// c (16, 8) += a (16, 8 words) b (8 words, 8), by a whole warp; a word is one TF32 value or two
// 16-bit ones. With g = lane / 4 and t = lane % 4, a lane holds
//   a[g][t], a[g + 8][t], a[g][t + 4], a[g + 8][t + 4]
//   b[t][g], b[t + 4][g]
//   c[g][2t], c[g][2t + 1], c[g + 8][2t], c[g + 8][2t + 1]
#define FASTRNN_MMA(Format, shape, type)                                                      \
  FASTRNN_INLINE void mma(Format, float (&c)[4], Words a, uint32_t b0, uint32_t b1) {         \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                      \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                             \
                 : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1)); \
  }
FASTRNN_MMA(Half, "m16n8k16", "f16")
FASTRNN_MMA(BFloat, "m16n8k16", "bf16")
FASTRNN_MMA(float, "m16n8k8", "tf32")
#undef FASTRNN_MMA

template <class Kernel>
__global__ void __launch_bounds__(kThreads, 1) entry(const __grid_constant__ Kernel kernel) {
  kernel.run();
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("fastrnn: CUDA error: ") + cudaGetErrorString(status));
}

inline int attribute(cudaDeviceAttr name, int64_t device) {
  int value;
  check(cudaDeviceGetAttribute(&value, name, int(device)));
  return value;
}

// Always raises the limit in full, so that launches from two host threads cannot lower it.
template <class Kernel>
int allow_all_shared_memory(int64_t device) {
  const int bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  check(cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  return bytes;
}

// How many blocks can wait for each other, at one to a multiprocessor, and their shared memory.
template <class Kernel>
Limits limits_of(int64_t device) {
  check(cudaSetDevice(int(device)));
  const int bytes = allow_all_shared_memory<Kernel>(device);
  int fitting;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&fitting, entry<Kernel>, kThreads, bytes));
  const bool together = fitting > 0 && attribute(cudaDevAttrCooperativeLaunch, device);
  return {together ? attribute(cudaDevAttrMultiProcessorCount, device) : 1, bytes};
}

// A kernel is a struct of arguments with a method run().
template <class Kernel>
void launch(const Queue& queue, const Launch& shape, Kernel kernel) {
  if (shape.blocks > INT32_MAX) throw std::runtime_error("fastrnn: too many blocks for a launch");
  check(cudaSetDevice(int(queue.device)));
  if (shape.shared_bytes > 48 * 1024) allow_all_shared_memory<Kernel>(queue.device);
  const auto* function = reinterpret_cast<const void*>(entry<Kernel>);
  const auto stream = static_cast<cudaStream_t>(queue.stream);
  const dim3 grid(unsigned(shape.blocks)), threads(kThreads);
  const size_t bytes = shape.shared_bytes;
  void* arguments[] = {&kernel};
  check(shape.cooperative
            ? cudaLaunchCooperativeKernel(function, grid, threads, arguments, bytes, stream)
            : cudaLaunchKernel(function, grid, threads, arguments, bytes, stream));
}

}  // namespace fastrnn::cuda
