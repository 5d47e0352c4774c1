// A handler may interrupt anything, so this one allocates nothing and takes no lock.
#include "crash.h"

#include <dirent.h>
#include <execinfo.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <charconv>
#include <climits>
#include <cstdint>
#include <cstring>
#include <initializer_list>

namespace jinfer {
namespace {

constexpr int kFrames = 32;

std::atomic<const char*> running{nullptr};
std::atomic<int> arrived{0};  // threads in the handler
struct sigaction earlier[NSIG];

void say(const char* text) { [[maybe_unused]] const auto written = write(STDERR_FILENO, text, std::strlen(text)); }

// Returns the path in a line of /proc/self/maps, if the line's range holds the address.
const char* path_in(const char* line, uintptr_t address) {
  const char* const end = line + std::strlen(line);
  uintptr_t start = 0;
  uintptr_t stop = 0;
  const char* const dash = std::from_chars(line, end, start, 16).ptr;
  if (dash != end) std::from_chars(dash + 1, end, stop, 16);
  return start <= address && address < stop ? std::strchr(line, '/') : nullptr;
}

// Returns the path of the file that is mapped at an address, or null. Only one thread may call it.
const char* file_at(const void* address) {
  static char chunk[4096], line[PATH_MAX + 128];
  const int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
  const char* path = nullptr;
  size_t length = 0;
  for (ssize_t count; !path && (count = read(maps, chunk, sizeof chunk)) > 0;) {
    for (ssize_t i = 0; i < count && !path; ++i) {
      if (chunk[i] == '\n') {
        line[length] = '\0';
        length = 0;
        path = path_in(line, reinterpret_cast<uintptr_t>(address));
      } else if (length + 1 < sizeof line) {
        line[length++] = chunk[i];
      }
    }
  }
  close(maps);
  return path;
}

// Brings every other thread into the handler, and waits for up to a second until they are there.
// Python's handler restores the default action before it prints, so a thread that crashed later would cut it short.
void hold_other_threads(int number) {
  alignas(dirent64) static char entries[4096];
  const int folder = open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const long own = syscall(SYS_gettid);
  int threads = 1;
  for (long count; (count = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;) {
    for (long offset = 0; offset < count;) {
      const auto* entry = reinterpret_cast<const dirent64*>(entries + offset);
      offset += entry->d_reclen;
      long thread = 0;
      std::from_chars(entry->d_name, entry->d_name + std::strlen(entry->d_name), thread);
      if (thread && thread != own && syscall(SYS_tgkill, getpid(), thread, number) == 0) ++threads;
    }
  }
  close(folder);
  for (int waited = 0; waited < 1000 && arrived < threads; ++waited) usleep(1000);
}

void describe(int number, const siginfo_t& info) {
  say("jinfer: a crash in native code");
  if (const char* kernel = running) say(", while the CPU kernel "), say(kernel), say(" was running");
  if (number == SIGBUS) {
    const char* const path = info.si_code == BUS_ADRERR ? file_at(info.si_addr) : nullptr;
    if (path) say("; "), say(path), say(" was cut short or became unreadable while it was in use");
    if (!path) say("; a mapped file, such as the model, may have been cut short or become unreadable");
  }
  say("\nNative stack (most recent call first):\n");
  void* frames[kFrames];
  backtrace_symbols_fd(frames, backtrace(frames, kFrames), STDERR_FILENO);
}

void report(int number, siginfo_t* info, void*) {
  if (arrived++) {
    sleep(5);  // the first thread must have time to finish
  } else {
    describe(number, *info);
    hold_other_threads(number);
  }
  sigaction(number, &earlier[number], nullptr);
  raise(number);
}

struct sigaction action_of(int number) {
  struct sigaction action;
  sigaction(number, nullptr, &action);
  return action;
}

void report_signal(int number) {
  if (action_of(number).sa_sigaction == report) return;
  void* frame;
  backtrace(&frame, 1);  // its first call loads the unwinder, which allocates
  struct sigaction action = {};
  action.sa_sigaction = report;
  action.sa_flags = SA_ONSTACK | SA_SIGINFO;
  sigaction(number, &action, &earlier[number]);
}

// A bus error that the program does not handle would end it without a word about the file.
__attribute__((constructor)) void report_unhandled_bus_errors() {
  if (action_of(SIGBUS).sa_handler == SIG_DFL) report_signal(SIGBUS);
}

}  // namespace

void report_crashes() {
  for (const int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT}) report_signal(number);
}

NamedForCrash::NamedForCrash(const char* kernel) : kernel_(kernel) { running = kernel; }
NamedForCrash::~NamedForCrash() { running.compare_exchange_strong(kernel_, nullptr); }

}  // namespace jinfer
