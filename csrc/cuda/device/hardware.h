// Every hardware instruction and runtime call. tests/backends/gpu/cuda/host/hardware.h stands in
// for it on the host.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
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

template <class T>
FASTRNN_INLINE T* afresh(T* x) {
  asm volatile("" : "+l"(x));
  return x;
}

// Returns an address in shared memory that the assembler cannot work out again at each use, as it
// likes to. A whole warp calls it.
template <class T>
FASTRNN_INLINE T* in_register(T* shared) {
  const uint32_t address = __shfl_sync(~0u, uint32_t(__cvta_generic_to_shared(shared)), thread());
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// After a look at global memory that was in vain. Each is a trip to L2, so after some seconds this
// ends the launch with an error, which the next call into CUDA reports.
FASTRNN_INLINE void give_way(uint32_t looks) {
  if (looks == 1u << 25) __trap();
}

// Adds one, and releases all writes that a block barrier has ordered before this call.
FASTRNN_INLINE void signal(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// The same, but it acquires what the earlier ones released, and returns their number.
FASTRNN_INLINE uint32_t count_in(uint32_t* counter) {
  uint32_t count;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(count)
               : "l"(counter)
               : "memory");
  return count;
}

// An acquiring load would empty L1. As in NCCL's simple protocol, it is enough that a block barrier
// follows, and that the data are then read past L1.
FASTRNN_INLINE uint32_t observe(const uint32_t* counter) {
  uint32_t count;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Each 64-bit element is atomic.
FASTRNN_INLINE void send(Tagged* to, Tagged value) {
  const uint64_t bits = value.word | uint64_t(value.tag) << 32;
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(bits) : "memory");
}
FASTRNN_INLINE Pack<Tagged, 2> look(const Tagged* from) {
  uint64_t a, b;
  asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(a), "=l"(b)
               : "l"(from)
               : "memory");
  return {{{uint32_t(a), uint32_t(a >> 32)}, {uint32_t(b), uint32_t(b >> 32)}}};
}

// For global memory that other blocks write.
FASTRNN_INLINE float load_past_l1(const float* from) {
  float x;
  asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(x) : "l"(from) : "memory");
  return x;
}
FASTRNN_INLINE Words load_past_l1(const Words* from) {
  Words x;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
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

// Makes the device current for our own copy of the runtime. torch has done so for the driver.
inline void use_device(int64_t device) {
  static thread_local int64_t current = -1;
  if (device != current) check(cudaSetDevice(int(device)));
  current = device;
}

// A kernel is a struct of arguments with a method run().
template <class Kernel>
cudaError_t try_launch(const Queue& queue, const Launch& shape, Kernel kernel) {
  if (shape.blocks > INT32_MAX) throw std::runtime_error("fastrnn: too many blocks for a launch");
  use_device(queue.device);
  static std::atomic<uint64_t> allowed{0};  // the devices on which it may take all shared memory
  const uint64_t own = queue.device < 64 ? uint64_t{1} << queue.device : 0;
  if (shape.shared_bytes > 48 * 1024 && !(allowed & own)) {
    const int most = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, queue.device);
    check(cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
    allowed |= own;
  }
  const auto* function = reinterpret_cast<const void*>(entry<Kernel>);
  const auto stream = static_cast<cudaStream_t>(queue.stream);
  const dim3 grid(unsigned(shape.blocks)), threads(kThreads);
  const size_t bytes = shape.shared_bytes;
  void* arguments[] = {&kernel};
  return shape.cooperative
             ? cudaLaunchCooperativeKernel(function, grid, threads, arguments, bytes, stream)
             : cudaLaunchKernel(function, grid, threads, arguments, bytes, stream);
}

template <class Kernel>
void launch(const Queue& queue, const Launch& shape, Kernel kernel) {
  check(try_launch(queue, shape, kernel));
}

// How many blocks can wait for each other, at one to a multiprocessor, and their shared memory.
// Under MPS a process may have fewer than the card reports, so an idle kernel asks the driver.
template <class Idle>
Limits limits_of(const Queue& queue, int64_t most) {
  const int bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, queue.device);
  if (!attribute(cudaDevAttrCooperativeLaunch, queue.device)) return {1, bytes};
  for (int64_t blocks = most;; --blocks) {
    const cudaError_t status = try_launch(queue, {blocks, bytes, true}, Idle{});
    if (status != cudaErrorCooperativeLaunchTooLarge || blocks == 1) {
      check(status);
      return {blocks, bytes};
    }
    cudaGetLastError();
  }
}

}  // namespace fastrnn::cuda
