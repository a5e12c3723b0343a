// Checks each primitive of hardware.h against plain arithmetic. The same file builds for a card and
// for the host, so passing on both shows that the host build behaves as the hardware does.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "cuda/recurrence/barrier.h"

using namespace fastrnn::cuda;

template <class T>
T* allocate(int count) {
  void* memory;
#ifdef __CUDACC__
  check(cudaMallocManaged(&memory, count * sizeof(T)));
#else
  memory = std::malloc(count * sizeof(T));
#endif
  return static_cast<T*>(std::memset(memory, 0, count * sizeof(T)));
}

// Runs a kernel that counts its failures, one counter for each thread.
template <class Kernel, class... Arguments>
int failures(Launch shape, Arguments... arguments) {
  int* wrong = allocate<int>(shape.blocks * kThreads);
  launch(Queue{0, nullptr}, shape, Kernel{wrong, arguments...});
#ifdef __CUDACC__
  check(cudaDeviceSynchronize());
#endif
  int total = 0;
  for (int i = 0; i < shape.blocks * kThreads; ++i) total += wrong[i];
  return total;
}

// Small integers, which every format holds exactly.
template <class T>
struct Mma {
  static constexpr int kPerWord = 4 / sizeof(T);
  int* wrong;

  static FASTRNN_INLINE float a(int row, int k) { return (row * 5 + k * k * 3 + row * k) % 17 - 8; }
  static FASTRNN_INLINE float b(int k, int column) { return (k * 7 + column * (k + 3)) % 19 - 9; }

  template <class Value>
  static FASTRNN_INLINE uint32_t word(int index, Value value) {
    T values[kPerWord];
    for (int i = 0; i < kPerWord; ++i) convert(value(index * kPerWord + i), values[i]);
    uint32_t bits;
    memcpy(&bits, values, 4);
    return bits;
  }

  FASTRNN_INLINE void run() const {
    const int g = thread() % 32 / 4, t = thread() % 4;
    Words fragment;
    for (int i = 0; i < 4; ++i) {
      fragment.at[i] = word(t + i / 2 * 4, [&](int k) { return a(g + i % 2 * 8, k); });
    }
    const auto column = [&](int k) { return b(k, g); };
    float c[4] = {0, 1, 2, 3};
    mma(T{}, c, fragment, word(t, column), word(t + 4, column));
    for (int i = 0; i < 4; ++i) {
      float expected = i;
      for (int k = 0; k < 8 * kPerWord; ++k) expected += a(g + i / 2 * 8, k) * b(k, 2 * t + i % 2);
      wrong[thread()] += c[i] != expected;
    }
  }
};

struct Conversions {
  int* wrong;

  template <class T>
  static FASTRNN_INLINE float through(float x) {
    T narrow;
    convert(x, narrow);
    return widen(narrow);
  }

  // Ties go to even in 16 bits, and away from zero in TF32.
  FASTRNN_INLINE void run() const {
    const float n = thread(), even = n + thread() % 2, nan = not_a_number();
    wrong[thread()] += through<Half>(1024.5f + n) != 1024 + even;
    wrong[thread()] += thread() < 127 && through<BFloat>(128.5f + n) != 128 + even;
    wrong[thread()] += as_float(round_tf32(-1024.5f - n)) != -1025 - n;
    wrong[thread()] += !std::isnan(through<Half>(nan)) + !std::isnan(through<BFloat>(nan));
    wrong[thread()] += !std::isnan(as_float(round_tf32(nan)));
  }
};

struct Activations {
  int* wrong;

  FASTRNN_INLINE void expect(float found, double exact) const {
    wrong[thread()] += !(fabs(found - exact) <= 4e-6 * fabs(exact) + 1e-30);
  }

  FASTRNN_INLINE void run() const {
    using Math = fastrnn::cells::Math<float>;
    const float x = (thread() - kThreads / 2) / 16.f;
    expect(power_of_two(x), exp2(double(x)));
    expect(reciprocal(x + 20), 1 / double(x + 20));
    expect(reciprocal_root(x + 20), 1 / sqrt(double(x + 20)));
    for (float scale = 0x1p-12f; scale < 1e3f; scale *= 8) {
      expect(Math::tanh(x * scale), tanh(double(x * scale)));
    }
    expect(Math::sigmoid(x), 1 / (1 + exp(-double(x))));
    expect(Math::sigmoid(x * 4096), (x > 0) + 0.5 * (x == 0));
  }
};

struct Reductions {
  int* wrong;

  FASTRNN_INLINE void run() const {
    wrong[thread()] += shuffle_xor(afresh(thread()), 5) != (thread() ^ 5);
    wrong[thread()] += across_warp<Max>(thread()) != (thread() | 31);
    wrong[thread()] += across_block(thread()) != kThreads * (kThreads - 1) / 2;
  }
};

// Each block reads what its neighbour has just written, again and again at the same addresses.
struct Exchange {
  int* wrong;
  char* counter;
  Words* words;
  int rounds;

  FASTRNN_INLINE void run() const {
    const Barrier barrier(counter, 0, blocks());
    const int own = block() * kThreads + thread(), all = blocks() * kThreads;
    for (int round = 1; round <= rounds; ++round) {
      const uint32_t bits = as_bits(round);
      words[round % 2 * all + own] = {{bits, bits, bits, bits}};
      barrier.meet(round);
      const Words* from = words + round % 2 * all + (own + kThreads + 33) % all;
      wrong[own] += load_past_l1(from).at[3] != bits;
      wrong[own] += load_past_l1(reinterpret_cast<const float*>(from)) != round;
    }
  }
};

// The same without a barrier: a word counts once it has the round's tag.
struct Links {
  int* wrong;
  Tagged* mail;
  uint32_t rounds;

  FASTRNN_INLINE void run() const {
    const int own = block() * kThreads + thread(), all = blocks() * kThreads;
    for (uint32_t round = 1; round <= rounds; ++round) {
      send(mail + round % 2 * all + own, {round * all + own, round});
      for (int other = 2 * thread(); other < all; other += 2 * kThreads) {
        Pack<Tagged, 2> found = look(mail + round % 2 * all + other);
        for (uint32_t looks = 0; found.at[0].tag != round || found.at[1].tag != round; ++looks) {
          give_way(looks), found = look(mail + round % 2 * all + other);
        }
        for (int i = 0; i < 2; ++i) wrong[own] += found.at[i].word != round * all + other + i;
      }
      sync_block();
    }
  }
};

struct Idle {
  FASTRNN_INLINE void run() const {}
};

// Waits for a block that does not exist, which must end the program with an error.
struct Abandoned {
  int* wrong;
  char* counter;

  FASTRNN_INLINE void run() const { Barrier(counter, 0, 2).meet(1); }
};

int main(int, char** arguments) {
  const std::string name = arguments[1];
  int wrong = -1;
  if (name == "mma_f16") wrong = failures<Mma<Half>>({1});
  if (name == "mma_bf16") wrong = failures<Mma<BFloat>>({1});
  if (name == "mma_tf32") wrong = failures<Mma<float>>({1});
  if (name == "conversions") wrong = failures<Conversions>({1});
  if (name == "activations") wrong = failures<Activations>({1});
  if (name == "reductions") wrong = failures<Reductions>({1, kReductionBytes});
  if (name == "abandoned") wrong = failures<Abandoned>({1}, allocate<char>(kCounterBytes));
  if (name == "barrier") {
    const Limits limits = limits_of<Idle>({0, nullptr}, 256);
    const int count = limits.resident_blocks;
    wrong = failures<Exchange>({count, limits.shared_bytes, true}, allocate<char>(kCounterBytes),
                               allocate<Words>(2 * count * kThreads), 4 * count);
    wrong += failures<Links>({count, limits.shared_bytes, true},
                             allocate<Tagged>(2 * count * kThreads), uint32_t(4 * count));
  }
  std::printf("%d wrong\n", wrong);
  return wrong != 0;
}
