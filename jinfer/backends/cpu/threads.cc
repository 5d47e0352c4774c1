#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace jinfer {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("yield"); }
#else
#error "jinfer's kernels run on x86-64 and 64-bit Arm"
#endif

using Clock = std::chrono::steady_clock;

// Long enough to bridge the host's work between two steps.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kMaxThreads = 1024;

// Spins for some microseconds, then offers the core to any thread that wants it.
template <class Condition>
bool spin_until(const Condition& condition) {
  for (int i = 0; i < 256; ++i) {
    if (condition()) return true;
    relax();
  }
  std::this_thread::yield();
  return false;
}

class ThreadPool {
 public:
  void run(int threads, int tasks, TaskFunction function, const void* context) {
    std::lock_guard<std::mutex> one_job_at_a_time(mutex_);
    while (int(workers_.size()) < threads - 1) hire();
    for (int i = 0; i < threads; ++i) {
      shares_[i].next.store(int64_t(tasks) * i / threads, std::memory_order_relaxed);
      shares_[i].end = int64_t(tasks) * (i + 1) / threads;
    }
    function_ = function;
    context_ = context;
    threads_.store(threads, std::memory_order_relaxed);
    ++epoch_;
    for (int i = 0; i < threads - 1; ++i) wake(*workers_[i]);
    work(0);
    ++epoch_;
    while (!spin_until([&] { return busy_ == 0; })) {}
  }

 private:
  struct alignas(64) Share {
    std::atomic<int> next;
    int end;
  };

  struct alignas(64) Worker {
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable bell;
  };

  void hire() {
    auto worker = std::make_unique<Worker>();
    std::thread(&ThreadPool::serve, this, worker.get(), int(workers_.size()) + 1).detach();
    workers_.push_back(std::move(worker));
  }

  static void wake(Worker& worker) {
    if (!worker.asleep) return;
    { std::lock_guard<std::mutex> until_it_waits(worker.mutex); }
    worker.bell.notify_one();
  }

  void serve(Worker* worker, int thread) {
    FlushDenormals flush;
    uint64_t served = 0;
    uint64_t epoch = 0;
    const auto wanted = [&] { return (epoch = epoch_) % 2 && epoch != served && thread < threads_; };
    for (;;) {
      const auto deadline = Clock::now() + kSpinTime;
      while (!spin_until(wanted)) {
        if (Clock::now() < deadline) continue;
        std::unique_lock<std::mutex> lock(worker->mutex);
        worker->asleep = true;
        if (!wanted()) worker->bell.wait(lock);
        worker->asleep = false;
        break;
      }
      if (!wanted()) continue;
      ++busy_;
      if (epoch_ == epoch) work(thread);  // still open, and the caller now waits for us
      --busy_;
      served = epoch;
    }
  }

  void work(int thread) {
    const int threads = threads_;
    for (int i = 0; i < threads; ++i) {
      Share& share = shares_[(thread + i) % threads];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) function_(context_, task, thread);
#ifdef __SANITIZE_THREAD__  // or one thread would finish a test's small job before another has woken
        if (i == 0 && task + 1 == share.end) std::this_thread::sleep_for(std::chrono::milliseconds(1));
#endif
      }
    }
  }

  std::mutex mutex_;
  std::vector<std::unique_ptr<Worker>> workers_;
  alignas(64) std::atomic<uint64_t> epoch_{0};  // odd while a job is open
  std::atomic<int> threads_{0};
  TaskFunction function_ = nullptr;
  const void* context_ = nullptr;
  alignas(64) std::atomic<int> busy_{0};
  Share shares_[kMaxThreads];
};

struct Scratch {
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  std::unique_ptr<Line[]> memory;
  size_t capacity = 0;
};

struct Store {
  std::mutex mutex;
  std::list<Scratch> idle;  // the last one in use first
  uint64_t finished = 0;
};

Store& store() {
  static Store* const store = new Store;  // never destroyed, like the pool
  return *store;
}

thread_local std::list<Scratch> borrowed;

}  // namespace

void run_tasks(int threads, int tasks, TaskFunction function, const void* context) {
  static ThreadPool* const pool = new ThreadPool;  // never destroyed: its workers outlive main()
  threads = std::min({threads, tasks, kMaxThreads});
  if (threads > 1) return pool->run(threads, tasks, function, context);
  for (int task = 0; task < tasks; ++task) function(context, task, 0);
}

Running::Running() {
  const std::lock_guard lock(store().mutex);
  if (store().idle.empty()) store().idle.emplace_front();
  borrowed.splice(borrowed.begin(), store().idle, store().idle.begin());
}

Running::~Running() {
  const std::lock_guard lock(store().mutex);
  store().idle.splice(store().idle.begin(), borrowed, borrowed.begin());
  ++store().finished;
}

uint8_t* scratch(size_t bytes) {
  Scratch& own = borrowed.front();
  if (bytes > own.capacity) {
    own.memory.reset(new Scratch::Line[bytes / 32 + 1]);  // twice the need; pages that are not touched cost nothing
    own.capacity = 2 * bytes;
  }
  auto* memory = reinterpret_cast<uint8_t*>(own.memory.get());
#ifdef __SANITIZE_ADDRESS__  // or the spare room would hide an overrun
  ASAN_POISON_MEMORY_REGION(memory, own.capacity);
  ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
#endif
  return memory;
}

void free_idle_scratch() {
  const std::lock_guard lock(store().mutex);
  store().idle.clear();
}

uint64_t finished_calls() {
  const std::lock_guard lock(store().mutex);
  return store().finished;
}

FlushDenormals::FlushDenormals() : saved_(float_mode()) { set_float_mode(saved_ | kFlushBits); }
FlushDenormals::~FlushDenormals() { set_float_mode(saved_); }

}  // namespace jinfer
