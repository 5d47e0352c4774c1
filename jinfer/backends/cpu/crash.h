// Says where native code was when the process crashed.
#pragma once

namespace jinfer {

// From now on a fatal signal prints its thread's native stack, and then goes to the handler that it had before.
// A bus error also names the mapped file. Unless the program handles those, they are reported even without this call.
void report_crashes();

// While it lives, a report names this kernel. Of several that run at once, that is the last to have started.
class NamedForCrash {
 public:
  explicit NamedForCrash(const char* kernel);
  ~NamedForCrash();

 private:
  const char* kernel_;
};

}  // namespace jinfer
