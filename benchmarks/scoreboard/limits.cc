// Prints what so many threads reach in a second: bytes read, in the best of several access patterns, and then
// multiply-adds of 8-bit integers in vector registers.
#include <sys/mman.h>
#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

typedef uint64_t Line __attribute__((vector_size(64)));
volatile uint64_t sink;

template <int kStreams, int kLocality>
void read_lines(const Line* lines, size_t count, size_t ahead) {
  Line sum = {};
  const size_t each = count / kStreams;
  for (size_t i = 0; i < each; ++i) {
    for (int stream = 0; stream < kStreams; ++stream) {
      if (ahead) __builtin_prefetch(lines + stream * each + i + ahead, 0, kLocality);
      sum ^= lines[stream * each + i];
    }
  }
  for (int i = 0; i < 8; ++i) sink = sink ^ sum[i];
}

// `step` does one multiply-add for each byte of a Sums.
#if defined(__AVX512VNNI__)
using Sums = __m512i;
Sums step(Sums sums, Sums a, Sums b) { return _mm512_dpbusd_epi32(sums, a, b); }
#elif defined(__AVX2__)
using Sums = __m256i;
Sums step(Sums sums, Sums a, Sums b) { return _mm256_add_epi16(sums, _mm256_maddubs_epi16(a, b)); }
#elif defined(__x86_64__)
using Sums = __m128i;
Sums step(Sums sums, Sums a, Sums b) { return _mm_add_epi16(sums, _mm_maddubs_epi16(a, b)); }
#else
using Sums = int32x4_t;
Sums step(Sums sums, Sums a, Sums b) { return vdotq_s32(sums, int8x16_t(a), int8x16_t(b)); }
#endif
#if defined(__x86_64__)
#define OPAQUE(value) asm volatile("" : "+v"(value))
#else
#define OPAQUE(value) asm volatile("" : "+w"(value))
#endif
constexpr size_t kChains = 12, kSteps = 10'000'000;

void multiply(size_t) {
  Sums sums[kChains] = {}, a = {}, b = {};
  OPAQUE(b);
  for (size_t i = 0; i < kSteps; ++i) {
#pragma GCC unroll 12
    for (Sums& sum : sums) {
      OPAQUE(a);
      sum = step(sum, a, b);
      OPAQUE(sum);
    }
  }
}

template <class Work>
double seconds_of(size_t threads, Work work) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> workers;
  for (size_t i = 0; i < threads; ++i) workers.emplace_back(work, i);
  for (auto& worker : workers) worker.join();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

int main(int, char** arguments) {
  const size_t threads = atoi(arguments[1]), bytes = size_t(1) << 31, each = bytes / sizeof(Line) / threads;
  auto* lines = static_cast<Line*>(aligned_alloc(1 << 21, bytes));
  madvise(lines, bytes, MADV_HUGEPAGE);
  memset(lines, 1, bytes);
  double reading = 1e9, multiplying = 1e9;
  for (auto read :
       {read_lines<1, 3>, read_lines<1, 2>, read_lines<2, 3>, read_lines<4, 3>, read_lines<4, 2>, read_lines<8, 3>}) {
    for (size_t ahead : {0, 16, 64}) {
      reading = std::min(reading, seconds_of(threads, [&](size_t i) { read(lines + i * each, each, ahead); }));
      multiplying = std::min(multiplying, seconds_of(threads, multiply));
    }
  }
  printf("%.0f %.0f\n", bytes / reading, threads * kSteps * kChains * sizeof(Sums) / multiplying);
}
