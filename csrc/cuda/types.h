// The number formats, and the shape of a launch.
#pragma once

#include <cstdint>

namespace fastrnn::cuda {

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

// N values that move in one aligned access.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};
using Words = Pack<uint32_t, 4>;

// A word and the round in which it was sent, which move in one access.
struct alignas(8) Tagged {
  uint32_t word, tag;
};

// Every kernel runs blocks of this size, which leaves each thread 168 registers.
constexpr int kWarps = 12, kThreads = 32 * kWarps;

struct Queue {
  int64_t device;
  void* stream;
};

struct Launch {
  int64_t blocks, shared_bytes = 0;
  bool cooperative = false;  // all blocks run at once, or the launch fails
};

struct Limits {
  int64_t resident_blocks, shared_bytes;
};

// Calls visit(T{}) for the format that Python names by `dtype`.
template <class Visit>
void with_format(int64_t dtype, Visit visit) {
  dtype == 0 ? visit(float{}) : dtype == 1 ? visit(Half{}) : visit(BFloat{});
}

}  // namespace fastrnn::cuda
