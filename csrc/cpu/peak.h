// A loop of nothing but float multiply-adds, which the benchmarks time as the machine's peak.
#pragma once

#include "cpu/arena.h"

namespace fastrnn::cpu {
namespace {

// Returns the number of operations done.
double multiply_adds(Index threads, Index rounds) {
  constexpr int kChains = 12;  // enough to fill two pipes, few enough for sixteen registers
  parallel(threads, threads, [&](Index) {
    volatile float unknown = 0.5f;
    const Vector<float> factor = splat<float>(unknown);
    Vector<float> chains[kChains];
#pragma GCC unroll 12
    for (int i = 0; i < kChains; ++i) chains[i] = splat<float>(unknown);
    for (Index round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
      for (int i = 0; i < kChains; ++i) chains[i] = chains[i] * factor + factor;
    }
#pragma GCC unroll 12
    for (int i = 0; i < kChains; ++i) unknown = sum<float>(chains[i]);
  });
  return 2.0 * kChains * kLanes<float> * rounds * threads;
}

}  // namespace
}  // namespace fastrnn::cpu
