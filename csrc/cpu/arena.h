// Views of rows, the carving of scratch memory, and typed forms of the runtime's task loop.
#pragma once

#include "cpu/runtime.h"
#include "cpu/vector.h"

namespace fastrnn::cpu {
namespace {

template <class T>
constexpr Index kLine = kLineBytes / sizeof(T);

// Rows at a fixed stride or, given `list`, wherever it says, from its `column` on.
template <class T>
struct Rows {
  T* data = nullptr;
  Index stride = 0;
  T* const* list = nullptr;
  Index column = 0;

  FASTRNN_INLINE T* operator[](Index i) const {
    return (list ? list[i] : data + i * stride) + column;
  }
  Rows from(Index row, Index first_column = 0) const {
    if (list) return {nullptr, 0, list + row, column + first_column};
    return {data + row * stride, stride, nullptr, column + first_column};
  }
  operator Rows<const T>() const { return {data, stride, list, column}; }
};

// Writes the sum of `count` rows to `total`, if that is wanted.
template <class T>
void add_rows(void* total, Rows<const T> rows, Index count, Index size) {
  if (!total) return;
  copy(static_cast<T*>(total), rows[0], {0, size});
  for (Index i = 1; i < count; ++i) add(static_cast<T*>(total), rows[i], {0, size});
}

// Hands out consecutive pieces of a block. Without a block, it measures what they need.
struct Arena {
  char* block = nullptr;
  Index used = 0;

  template <class T>
  T* take(Index count) {
    T* piece = block ? reinterpret_cast<T*>(block + used) : nullptr;
    used += round_up(count * sizeof(T), kLineBytes);
    return piece;
  }

  // The stride is an odd number of lines, so that a column spreads over all the cache's sets.
  template <class T>
  Rows<T> rows(Index count, Index size) {
    const Index stride = (ceil_div(size, kLine<T>) | 1) * kLine<T>;
    return {take<T>(count * stride + kLine<T>), stride};
  }
};

// Calls carve(arena) twice: to measure, and on the scratch memory that `body` then runs with.
template <class Carve, class Body>
void with_scratch(Carve carve, Body body) {
  Arena measure;
  carve(measure);
  const Scratch scratch(measure.used);
  Arena arena{scratch.data};
  carve(arena);
  body();
}

template <class Task>
bool parallel(Index threads, Index tasks, const Task& task, bool together = false) {
  const auto call = [](const void* context, Index i) { (*static_cast<const Task*>(context))(i); };
  return run_tasks(threads, tasks, together, call, &task);
}

// How many threads are worth waking for this many vector operations.
inline Index tasks_for(double operations, Index threads) {
  return max(1, min(threads, operations / 8192));
}

}  // namespace
}  // namespace fastrnn::cpu
