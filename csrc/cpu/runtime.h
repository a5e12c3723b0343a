// Threads and memory. Nothing here is inline, so none of it is compiled for a wider instruction
// set.
#pragma once

#include <cstdint>

#include "cpu/jobs.h"

namespace fastrnn::cpu {

constexpr Index kLineBytes = 64;

// The size of one core's second-level cache.
Index l2_bytes();

// How many threads a call may use: one in a forked child, where OpenMP would hang.
Index usable_threads(Index asked);

// False while the calling thread does better alone, because other work keeps its pool from running.
bool threads_pay();

// Makes that false for so many nanoseconds.
void rest_threads(Index time);

// Runs task(context, i) for each i below `tasks`, with denormals flushed to zero, on a pool of
// `threads`. With `together`, each task needs a thread of its own: if there are too few,
// nothing runs and the result is false.
bool run_tasks(Index threads, Index tasks, bool together, void (*task)(const void*, Index),
               const void* context);

// Zeroed memory is a valid barrier.
struct alignas(kLineBytes) Barrier {
  uint32_t arrivals, sleepers;
  int waker;  // the core of the thread that last woke them
};

// Waits until the barrier has seen `target` arrivals in all, this one included.
void arrive_and_wait(Barrier& barrier, uint32_t target);

// Asks for huge pages under a large buffer that is about to be filled. Faulting it in by small
// pages can cost more than the arithmetic.
void will_fill(void* data, Index bytes);

// Unset, line-aligned memory for one call. A small block stays with the calling thread for its
// next call, which then meets no page faults; nothing in it is ever read again.
class Scratch {
 public:
  explicit Scratch(Index bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  char* data;

 private:
  Index bytes_;
};

}  // namespace fastrnn::cpu
