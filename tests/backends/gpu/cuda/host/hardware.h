// csrc/cuda/device/hardware.h for the host, with a thread for each lane. Only the barriers and the
// counters order memory, so ThreadSanitizer reports what a kernel shares without them.
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <stdexcept>
#include <thread>
#include <vector>

#include "cells/cell.h"
#include "cuda/types.h"

namespace fastrnn::cuda {
namespace host {

struct Gate {
  pthread_barrier_t barrier;
  explicit Gate(int threads = 32) { pthread_barrier_init(&barrier, nullptr, threads); }
  ~Gate() { pthread_barrier_destroy(&barrier); }
  void pass() { pthread_barrier_wait(&barrier); }
};

struct Offer {
  float a[4][2], b[2][2];  // by word, then by value in the word
  float shuffled;
};

struct Block {
  Gate all{kThreads}, warps[kWarps];
  Offer offers[2][kThreads];  // two in turn, so that an exchange needs one barrier
  std::vector<Words> shared;  // of the exact size, and full of NaN
  explicit Block(int64_t bytes) : shared((bytes + 15) / 16, Words{{~0u, ~0u, ~0u, ~0u}}) {}
};

struct Lane {
  int thread, block, blocks, turn;
  Block* home;
};
inline thread_local Lane lane;

// Runs work(i) on that many threads, which are kept: starting one is slow under a sanitizer.
inline void on_threads(int count, const std::function<void(int)>& work) {
  struct Worker {
    sem_t start, end;
    const std::function<void(int)>* work;
  };
  static auto& workers = *new std::deque<Worker>;
  for (int i = workers.size(); i < count; ++i) {
    Worker& worker = workers.emplace_back();
    sem_init(&worker.start, 0, 0), sem_init(&worker.end, 0, 0);
    std::thread([&worker, i] {
      while (!sem_wait(&worker.start)) (*worker.work)(i), sem_post(&worker.end);
    }).detach();
  }
  for (int i = 0; i < count; ++i) workers[i].work = &work, sem_post(&workers[i].start);
  for (int i = 0; i < count; ++i) sem_wait(&workers[i].end);
}

// Returns the offers of the warp's 32 lanes.
inline const Offer* exchange(const Offer& own) {
  Offer* offers = lane.home->offers[lane.turn ^= 1];
  offers[lane.thread] = own;
  lane.home->warps[lane.thread / 32].pass();
  return offers + lane.thread / 32 * 32;
}

}  // namespace host

inline int thread() { return host::lane.thread; }
inline int block() { return host::lane.block; }
inline int blocks() { return host::lane.blocks; }
inline void sync_block() { host::lane.home->all.pass(); }
inline char* shared_memory() { return reinterpret_cast<char*>(host::lane.home->shared.data()); }
inline float shuffle_xor(float x, int lanes) {
  return host::exchange({{}, {}, x})[thread() % 32 ^ lanes].shuffled;
}

template <class T>
T afresh(T x) {
  return x;
}
template <class T>
T* in_register(T* shared) {
  return shared;
}
#ifdef FASTRNN_IMPATIENT
constexpr uint32_t kMostLooks = 500;
#else
constexpr uint32_t kMostLooks = 25'000;
#endif
inline void give_way(uint32_t looks) {
  usleep(looks < 20 ? 200 * (1 + looks) : 4000);  // whole blocks may be looking
  if (looks < kMostLooks) return;
  std::fputs("fastrnn: CUDA error: a kernel gave up\n", stderr);
  std::_Exit(1);
}
inline void signal(uint32_t* counter) { __atomic_fetch_add(counter, 1, __ATOMIC_RELEASE); }
inline uint32_t count_in(uint32_t* counter) {
  return __atomic_fetch_add(counter, 1, __ATOMIC_ACQ_REL);
}
inline uint32_t observe(const uint32_t* counter) {
  return __atomic_load_n(counter, __ATOMIC_ACQUIRE);
}
inline void send(Tagged* to, Tagged value) { __atomic_store(to, &value, __ATOMIC_RELAXED); }
inline Pack<Tagged, 2> look(const Tagged* from) {
  Pack<Tagged, 2> found;
  for (int i = 0; i < 2; ++i) __atomic_load(from + i, found.at + i, __ATOMIC_RELAXED);
  return found;
}
inline float load_past_l1(const float* from) { return *from; }
inline Words load_past_l1(const Words* from) { return *from; }

inline float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t as_bits(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float widen(Half x) { return __builtin_bit_cast(_Float16, x.bits); }
inline void convert(float x, Half& to) { to.bits = __builtin_bit_cast(uint16_t, _Float16(x)); }
inline void convert(float x, BFloat& to) {
  to.bits = x != x ? 0x7fff : (as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1)) >> 16;
}
inline uint32_t round_tf32(float x) {
  return x != x ? 0x7fffe000 : (as_bits(x) + 0x1000) & ~0x1fff;
}

inline float power_of_two(float x) { return std::exp2(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float reciprocal_root(float x) { return 1 / std::sqrt(x); }

namespace host {

inline void unpack(float, uint32_t word, float* to) { to[0] = as_float(word & ~0x1fff), to[1] = 0; }
inline void unpack(Half, uint32_t word, float* to) {
  to[0] = widen(Half{uint16_t(word)}), to[1] = widen(Half{uint16_t(word >> 16)});
}
inline void unpack(BFloat, uint32_t word, float* to) {
  to[0] = as_float(word << 16), to[1] = as_float(word & ~0xffff);
}

// Touches nothing but the offers, so the sanitizers need not slow it down.
__attribute__((no_sanitize("address", "thread", "undefined"))) inline float dot(const Offer* offers,
                                                                                int row,
                                                                                int column) {
  float sum = 0;
  for (int k = 0; k < 8; ++k) {
    const float* a = offers[row % 8 * 4 + k % 4].a[row / 8 + k / 4 * 2];
    const float* b = offers[column * 4 + k % 4].b[k / 4];
    sum += a[0] * b[0] + a[1] * b[1];
  }
  return sum;
}

}  // namespace host

template <class Format>
void mma(Format format, float (&c)[4], Words a, uint32_t b0, uint32_t b1) {
  host::Offer own = {};
  for (int i = 0; i < 4; ++i) host::unpack(format, a.at[i], own.a[i]);
  host::unpack(format, b0, own.b[0]);
  host::unpack(format, b1, own.b[1]);
  const host::Offer* offers = host::exchange(own);
  const int g = thread() % 32 / 4, t = thread() % 4;
  for (int i = 0; i < 4; ++i) c[i] += host::dot(offers, g + i / 2 * 8, 2 * t + i % 2);
}

template <class Kernel>
Limits limits_of(const Queue&, int64_t) {
  return {4, 227 * 1024};
}

// Blocks of a cooperative launch run together. The others take turns on one set of threads, so a
// kernel that waits for another block without the right to would give up.
template <class Kernel>
void launch(const Queue&, const Launch& shape, Kernel kernel) {
  const int count = shape.blocks, together = shape.cooperative ? count : 1;
  if (count < 1) throw std::runtime_error("a launch needs a block");
  std::deque<host::Block> homes;
  for (int i = 0; i < count; ++i) homes.emplace_back(shape.shared_bytes);
  host::on_threads(together * kThreads, [&](int i) {
    for (int index = i / kThreads; index < count; index += together) {
      host::lane = {i % kThreads, index, count, 0, &homes[index]};
      kernel.run();
    }
  });
}

}  // namespace fastrnn::cuda
