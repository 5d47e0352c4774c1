// A handler may interrupt anything, so this one allocates nothing and takes no lock.
#include "crash.h"

#include <execinfo.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <initializer_list>

namespace jinfer {
namespace {

constexpr int kFrames = 32;

std::atomic<const char*> running{nullptr};
std::atomic<bool> reported{false};
struct sigaction earlier[NSIG];

void say(const char* text) { [[maybe_unused]] const auto written = write(STDERR_FILENO, text, std::strlen(text)); }

void report(int number) {
  if (reported.exchange(true)) {
    sleep(5);  // a kernel's threads tend to crash together, and the first must have time to finish
  } else {
    say("jinfer: a crash in native code");
    if (const char* kernel = running) say(", while the CPU kernel "), say(kernel), say(" was running");
    if (number == SIGBUS) say("; a mapped file, such as the model, may have been cut short or become unreadable");
    say("\nNative stack (most recent call first):\n");
    void* frames[kFrames];
    backtrace_symbols_fd(frames, backtrace(frames, kFrames), STDERR_FILENO);
  }
  sigaction(number, &earlier[number], nullptr);
  raise(number);
}

}  // namespace

void report_crashes() {
  void* frame;
  backtrace(&frame, 1);  // its first call loads the unwinder, which allocates
  struct sigaction action = {};
  action.sa_handler = report;
  action.sa_flags = SA_ONSTACK;
  for (const int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT}) sigaction(number, &action, &earlier[number]);
}

NamedForCrash::NamedForCrash(const char* kernel) : kernel_(kernel) { running = kernel; }
NamedForCrash::~NamedForCrash() { running.compare_exchange_strong(kernel_, nullptr); }

}  // namespace jinfer
