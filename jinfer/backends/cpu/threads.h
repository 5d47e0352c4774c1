// The kernels' own thread pool, and their scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jinfer {

using TaskFunction = void (*)(const void* context, int task, int thread);

// Runs tasks 0 to `tasks` - 1 on the caller and up to `threads` - 1 workers. Each thread starts on a contiguous share,
// so that it reads memory in order, and then helps the others. Nobody waits for a worker that has not woken.
void run_tasks(int threads, int tasks, TaskFunction function, const void* context);

template <class Body>
static void parallel(int threads, int tasks, const Body& body) {
  const auto call = [](const void* context, int task, int thread) {
    (*static_cast<const Body*>(context))(task, thread);
  };
  run_tasks(threads, tasks, call, &body);
}

// A kernel's call. It borrows scratch memory for its thread, so that none is tied up in threads that XLA leaves idle.
class Running {
 public:
  Running();
  ~Running();
};

// The running call's scratch memory, aligned to a cache line. It is valid until that call asks again.
uint8_t* scratch(size_t bytes);

void free_idle_scratch();
uint64_t finished_calls();

// Flushes denormal numbers to zero while it lives, so that a result does not depend on the thread that computed it.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();

 private:
  uint64_t saved_;
};

}  // namespace jinfer
