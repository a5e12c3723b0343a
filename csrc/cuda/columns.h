// What pooling and the head share: sums down the columns of a matrix, V columns to a lane.
#pragma once

#include <initializer_list>

#include "cuda/values.h"

namespace fastrnn::cuda {

inline int64_t count_of(int64_t total, int64_t each) { return (total + each - 1) / each; }

// Calls visit(T{}, V), where V is 4 if every size and address allows it, and else 1.
template <class Visit>
void with_vector(int64_t dtype, int64_t sizes, std::initializer_list<const void*> arrays,
                 Visit visit) {
  bool aligned = sizes % 4 == 0;
  for (const void* array : arrays) aligned &= reinterpret_cast<uintptr_t>(array) % 16 == 0;
  with_format(dtype, [&](auto format) {
    aligned ? visit(format, std::integral_constant<int, 4>{})
            : visit(format, std::integral_constant<int, 1>{});
  });
}

// A block has 32 * V columns of one matrix in a batch, and its warps share out the rows.
template <int V>
struct Columns {
  int64_t matrix, column;
  bool exists, first;  // whether the lane has columns; whether the block has the matrix's first

  static Launch launch(int64_t batch, int64_t width) {
    return {batch * count_of(width, 32 * V), 4 * V * kThreads};
  }

  FASTRNN_INLINE explicit Columns(int64_t width) {
    const int strips = (width + 32 * V - 1) / (32 * V);
    matrix = block() / strips, column = (int64_t(block() % strips) * 32 + thread() % 32) * V;
    exists = column < width, first = block() % strips == 0;
  }

  // Leaves the sum over all warps with the first, and returns whether this lane should store it.
  FASTRNN_INLINE bool total(float (&sum)[V]) const {
    float* shared = reinterpret_cast<float*>(shared_memory());
    sync_block();
    store<float>(shared, thread() * V, sum);
    sync_block();
    if (thread() >= 32) return false;
    for (int warp = 1; warp < kWarps; ++warp) {
      const auto part = load<float, V>(shared, (warp * 32 + thread()) * V);
#pragma unroll
      for (int v = 0; v < V; ++v) sum[v] += part.at[v];
    }
    return exists;
  }
};

}  // namespace fastrnn::cuda
