// Finds the instruction sets that this processor has.
#include <vector>

#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jinfer {

extern const Level portable, avx, avx2, avx512, neon;

#ifdef JINFER_ONLY_LEVEL
static std::vector<const Level*> detect() { return {&JINFER_ONLY_LEVEL}; }
#else
static std::vector<const Level*> detect() {
  std::vector<const Level*> found;
#if defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(feature)
  if (HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") && HAS("avx512vnni")) found.push_back(&avx512);
  if (HAS("avx2") && HAS("fma")) found.push_back(&avx2);
  if (HAS("avx")) found.push_back(&avx);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&neon);
#endif
  found.push_back(&portable);
  return found;
}
#endif

const Level* level(int index) {
  static const std::vector<const Level*> levels = detect();
  return size_t(index) < levels.size() ? levels[index] : nullptr;
}

}  // namespace jinfer
