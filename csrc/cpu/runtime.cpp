#include "cpu/runtime.h"

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <new>
#include <sstream>
#include <string>
#include <utility>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fastrnn::cpu {
namespace {

constexpr Index kHugePage = 2 << 20;
constexpr Index kKeptBytes = 64 << 20;  // the most scratch memory that a thread keeps
constexpr int kSpins = 256;             // before a wait is timed
// In nanoseconds.
constexpr Index kMostSpinning = 200'000;  // well over the time that a sleeper takes to wake
constexpr Index kSlack = 500'000, kMostCredit = 4'000'000, kLongestRest = 1'000'000'000;

// Whether the process was forked before this module was loaded: Linux's flag PF_FORKNOEXEC.
bool began_as_fork() {
  std::string line, field;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int i = 0; i < 6; ++i) fields >> field;
  unsigned flags = 0;
  return fields >> flags && flags & 0x40;
}

bool forked = began_as_fork();
[[maybe_unused]] const int fork_hook = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// Gradients that vanish over a long sequence would otherwise slow every operation on them.
class FlushDenormals {
 public:
#if defined(__x86_64__)
  FlushDenormals() : before_(_mm_getcsr()) { _mm_setcsr(before_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(before_); }
#elif defined(__aarch64__)
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(before_));
    asm volatile("msr fpcr, %0" : : "r"(before_ | (1 << 24)));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(before_)); }
#endif

 private:
  uint64_t before_;
};

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

struct Block {
  char* data = nullptr;
  Index bytes = 0;
  ~Block() { std::free(data); }
};

thread_local Block kept;

Index now(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * Index{1'000'000'000} + time.tv_nsec;
}

// What the pool has lately saved this thread: its tasks' processor time, less the time that they
// took. When that turns into a loss, the thread works alone for many times as long.
struct Account {
  Index credit = 0, rest = 0, rests_until = 0;

  void add(Index saved, Index time) {
    credit = std::min(credit + saved, kMostCredit);
    if (credit > kSlack) rest = 0;
    if (credit > -kSlack) return;
    rest = std::max(std::min(2 * rest, kLongestRest), std::min(-20 * credit, 5 * kLongestRest));
    rests_until = time + rest, credit = 0;
  }
};

thread_local Account account;
thread_local Index idle_time;  // processor time that this thread has spent at barriers

thread_local bool shares_core;  // with the thread that last woke it, so that spinning is in vain

int core() {
#ifdef __linux__
  return sched_getcpu();
#else
  return -1;
#endif
}

void sleep_while([[maybe_unused]] uint32_t* word, [[maybe_unused]] uint32_t value) {
#ifdef __linux__
  syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, nullptr, nullptr, 0);
#else
  sched_yield();
#endif
}

void wake_all([[maybe_unused]] uint32_t* word) {
#ifdef __linux__
  syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
#endif
}

}  // namespace

Index l2_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return std::clamp<Index>(reported, 256 << 10, 2 << 20);
#endif
  return 1 << 20;
}

Index usable_threads([[maybe_unused]] Index asked) {
#ifdef _OPENMP
  if (!forked && !omp_in_parallel()) return asked;
#endif
  return 1;
}

bool threads_pay() { return now() >= account.rests_until; }

void rest_threads(Index time) { account = {0, 0, now() + time}; }

bool run_tasks(Index threads, Index tasks, bool together, void (*task)(const void*, Index),
               const void* context) {
  const auto run_share = [&](Index thread, Index granted) {
    if (together && granted < tasks) return false;
    [[maybe_unused]] const FlushDenormals flush;
    for (Index i = thread; i < tasks; i += granted) task(context, i);
    return true;
  };
#ifdef _OPENMP
  if (threads > 1 && tasks > 1 && threads_pay()) {
    bool ran = true;
    std::atomic<Index> work{0};
    const Index start = now();
    // Always the whole pool: libgomp ends the threads that a smaller region leaves out.
#pragma omp parallel num_threads(threads)
    {
      const Index before = now(CLOCK_THREAD_CPUTIME_ID) - idle_time;
      const int thread = omp_get_thread_num();
      if (!run_share(thread, omp_get_num_threads()) && thread == 0) ran = false;
      work += now(CLOCK_THREAD_CPUTIME_ID) - idle_time - before;
    }
    const Index end = now();
    account.add(work - (end - start), end);
    return ran;
  }
#else
  (void)threads;
#endif
  return run_share(0, 1);
}

void arrive_and_wait(Barrier& barrier, uint32_t target) {
  uint32_t seen = __atomic_add_fetch(&barrier.arrivals, 1, __ATOMIC_SEQ_CST);
  if (seen == target && __atomic_load_n(&barrier.sleepers, __ATOMIC_SEQ_CST)) {
    __atomic_store_n(&barrier.waker, core(), __ATOMIC_RELAXED);
    wake_all(&barrier.arrivals);
  }
  const auto met = [&](int spins) {
    for (; static_cast<int32_t>(seen - target) < 0; relax()) {
      if (!spins--) return false;
      seen = __atomic_load_n(&barrier.arrivals, __ATOMIC_ACQUIRE);
      if (static_cast<int32_t>(seen - target) >= 0) break;
    }
    return true;
  };
  if (met(kSpins)) return;
  const Index before = now(CLOCK_THREAD_CPUTIME_ID),
              deadline = now() + kMostSpinning * !shares_core;
  while (!met(kSpins / 8)) {
    if (now() < deadline) continue;
    // Sleeping frees the core for the awaited thread. Yielding would hand it to any other work.
    __atomic_add_fetch(&barrier.sleepers, 1, __ATOMIC_SEQ_CST);
    sleep_while(&barrier.arrivals, seen);
    __atomic_sub_fetch(&barrier.sleepers, 1, __ATOMIC_SEQ_CST);
    shares_core = core() >= 0 && core() == __atomic_load_n(&barrier.waker, __ATOMIC_RELAXED);
  }
  idle_time += now(CLOCK_THREAD_CPUTIME_ID) - before;
}

void will_fill([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<Index>(data);
  const Index begin = (address + kHugePage - 1) & -kHugePage, end = (address + bytes) & -kHugePage;
  if (data && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Scratch::Scratch(Index bytes) {
  if (kept.data && kept.bytes >= bytes) {
    data = std::exchange(kept.data, nullptr);
    bytes_ = std::exchange(kept.bytes, 0);
    return;
  }
  std::free(std::exchange(kept.data, nullptr));  // too small: it would only raise the peak
  kept.bytes = 0;
  const Index alignment = bytes >= kHugePage / 4 ? kHugePage : kLineBytes;
  bytes_ = (bytes + alignment) & -alignment;
  data = static_cast<char*>(std::aligned_alloc(alignment, bytes_));
  if (!data) throw std::bad_alloc();
  will_fill(data, bytes_);
}

Scratch::~Scratch() {
  if (bytes_ <= kKeptBytes && bytes_ > kept.bytes) {
    std::swap(data, kept.data);
    kept.bytes = bytes_;
  }
  std::free(data);
}

}  // namespace fastrnn::cpu
