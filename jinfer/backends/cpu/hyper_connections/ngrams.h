// The embeddings of hashed n-grams: their rows of the table, and their way into the streams.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "../matmul/product.h"
#include "mixing.h"
#include "windows.h"

namespace jinfer {
namespace {

// Has the system start to read these bytes of a mapped file, so that many rows are on their way from the disk at once.
inline void ask_for(const uint8_t* data, size_t size) {
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t lead = uintptr_t(data) % page;
  madvise(const_cast<uint8_t*>(data - lead), lead + size, MADV_WILLNEED);
}

void embed_ngrams(const EmbedNgramsJob& job) {
  const FormatKernels& format = *kernels_for(job.table.format);
  const size_t columns = job.table.columns;
  const size_t row_bytes = format.row_bytes(columns);
  const int heads_of_order = job.heads / job.tokens.kept;
  const auto for_each_head = [&](const auto& body) {
    for_each_row(job.threads, job.tokens.spans, [&](Span span, size_t row, int) {
      uint64_t hash = job.tokens.rows[row] * job.multipliers[0];
      bool is_cut = false;
      for (int back = 1, head = 0; back <= job.tokens.kept; ++back) {
        const int32_t* token = earlier(job.tokens, span, row, back);
        is_cut = is_cut || !token || *token == job.boundary;
        hash ^= (is_cut ? job.boundary : *token) * job.multipliers[back];
        for (; head < back * heads_of_order; ++head) {
          const uint64_t index = hash % job.moduli[head] + job.offsets[head];
          body(job.table.data + index * row_bytes, job.out + (row * job.heads + head) * columns);
        }
      }
    });
  };
  for_each_head([&](const uint8_t* stored, float*) { ask_for(stored, row_bytes); });
  for_each_head([&](const uint8_t* stored, float* out) { format.decode_row(stored, columns, out); });
  slide(job.tokens);
}

void add_ngrams(const NgramsJob& job) {
  const int width = job.width;
  const int size = job.window.width;
  const int step = job.window.kept / (job.taps - 1);
  const size_t each = whole_lines(max(2 * width, size) * sizeof(float));
  uint8_t* memory = scratch(job.threads * each);

  for_each_row(job.threads, job.window.spans, [&](Span, size_t row, int thread) {
    float* key = reinterpret_cast<float*>(memory + thread * each);
    float* query = key + width;
    float* gated = key;
    for (int m = 0; m < job.streams; ++m) {
      const size_t at = row * size + m * width;
      normalise(job.keys + at, width, norm_of_stream(job.key_norm, m, width), key);
      normalise(job.x + at, width, norm_of_stream(job.query_norm, m, width), query);
      const float match = inner_product(key, query, width) / __builtin_sqrtf(width);
      const float root = __builtin_sqrtf(max(1e-6f, __builtin_fabsf(match)));
      const float gate = logistic(match ? __builtin_copysignf(root, match) : 0);
      for (int i = 0; i < width; ++i) job.x[at + i] += gated[i] = gate * job.value[row * width + i];
      normalise(gated, width, norm_of_stream(job.last_norm, m, width), job.normalised + at);
    }
  });

  for_each_row(job.threads, job.window.spans, [&](Span span, size_t row, int thread) {
    float* __restrict sums = static_cast<float*>(memset(memory + thread * each, 0, size * sizeof(float)));
    for (int tap = 0; tap < job.taps; ++tap) {
      const float *input = earlier(job.window, span, row, (job.taps - 1 - tap) * step);
      const float* weights = job.convolution + size_t(tap) * size;
      if (!input) continue;
      for (int i = 0; i < size; ++i) sums[i] += weights[i] * input[i];
    }
    float* x = job.x + row * size;
    for (int i = 0; i < size; i += kLanes) {
      store_some(x + i, load_some<F32>(x + i, size - i) + silu(load_some<F32>(sums + i, size - i)), size - i);
    }
  });
  slide(job.window);
}

}  // namespace
}  // namespace jinfer
