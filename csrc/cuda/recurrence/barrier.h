#pragma once

#include "cuda/values.h"

namespace fastrnn::cuda {

constexpr int kCounterBytes = 128;  // a cache line each

// A barrier among blocks of a cooperative launch, in two halves so that work fits between them.
// The counter starts at zero and only rises. With one member it is the block's own barrier.
// It leaves L1 alone, so what other blocks have written must be read by load_past_l1.
struct Barrier {
  // In two warps, so that the fence does not hold up the watch; the last ones have the least to do.
  static constexpr int kSignaller = kThreads - 32, kWatcher = kThreads - 64;

  uint32_t* counter;
  uint32_t members;

  FASTRNN_INLINE Barrier(char* counters, int64_t index, int64_t size)
      : counter(reinterpret_cast<uint32_t*>(counters + index * kCounterBytes)), members(size) {}

  FASTRNN_INLINE void arrive() const {
    sync_block();
    if (members > 1 && thread() == kSignaller) signal(counter);
  }

  // Until every member has arrived that many times.
  FASTRNN_INLINE void wait(uint32_t round) const {
    if (members == 1) return;
    if (thread() == kWatcher) {
      for (uint32_t looks = 0; int32_t(observe(counter) - round * members) < 0; ++looks) {
        give_way(looks);
      }
    }
    sync_block();
  }

  FASTRNN_INLINE void meet(uint32_t round) const {
    arrive();
    wait(round);
  }
};

}  // namespace fastrnn::cuda
