// Prints the best read bandwidth, in bytes a second, that so many threads reach over several access patterns.
#include <sys/mman.h>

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

int main(int, char** arguments) {
  const size_t threads = atoi(arguments[1]), bytes = size_t(1) << 31, each = bytes / sizeof(Line) / threads;
  auto* lines = static_cast<Line*>(aligned_alloc(1 << 21, bytes));
#ifdef MADV_HUGEPAGE
  madvise(lines, bytes, MADV_HUGEPAGE);
#endif
  memset(lines, 1, bytes);
  double best = 0;
  for (auto read :
       {read_lines<1, 3>, read_lines<1, 2>, read_lines<2, 3>, read_lines<4, 3>, read_lines<4, 2>, read_lines<8, 3>}) {
    for (size_t ahead : {0, 16, 64}) {
      const auto start = std::chrono::steady_clock::now();
      std::vector<std::thread> readers;
      for (size_t i = 0; i < threads; ++i) readers.emplace_back(read, lines + i * each, each, ahead);
      for (auto& reader : readers) reader.join();
      const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      best = std::max(best, bytes / seconds);
    }
  }
  printf("%.0f\n", best);
}
