// Reading from the streams and writing to them, around the matmuls. Each token is one task.
#pragma once

#include "../threads.h"
#include "../vectors.h"
#include "jobs.h"

namespace jinfer {
namespace {

INLINE F32 logistic(F32 x) { return 1.0f / (1.0f + exp(-x)); }
INLINE float logistic(float x) { return 1 / (1 + __builtin_expf(-x)); }

// In four sums, so that it does not wait on a single chain of additions.
inline float inner_product(const float* a, const float* b, int size) {
  F32 sums[4] = {};
  int i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    UNROLL for (int j = 0; j < 4; ++j) {
      sums[j] = fma(load<F32>(a + i + j * kLanes), load<F32>(b + i + j * kLanes), sums[j]);
    }
  }
  for (; i < size; i += kLanes) sums[0] = fma(load_some<F32>(a + i, size - i), load_some<F32>(b + i, size - i), sums[0]);
  return sum_lanes<float>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

INLINE Norm norm_of_stream(Norm norm, int stream, int width) { return {norm.weight + stream * width, norm.epsilon}; }

void open_streams(const OpenJob& job) {
  const size_t size = job.streams * job.width;
  parallel(job.threads, job.tokens, [&](int token, int) {
    float* y = job.y + token * size;
    for (int m = 0; m < job.streams; ++m) {
      const float* x = job.x + token * size + m * job.width;
      normalise(x, job.width, norm_of_stream(job.norm, m, job.width), y + m * job.width);
    }
    for (int m = 0; m < job.streams && job.inject; ++m) {
      job.shares[token * job.streams + m] = 2 * logistic(inner_product(job.inject + m * size, y, size) / job.streams);
    }
  });
}

void scaled_silu(const SiluJob& job) {
  parallel(job.threads, job.tokens, [&](size_t token, int) {
    for (int i = 0; i < job.width; i += kLanes) {
      const size_t at = token * job.width + i;
      store_some(job.out + at, silu(load_some<F32>(job.x + at, job.width - i) * job.scale), job.width - i);
    }
  });
}

void blend_streams(const BlendJob& job) {
  const int streams = job.streams;
  const int width = job.width;
  parallel(job.threads, job.tokens, [&](size_t token, int) {
    for (int i = 0; i < width; i += kLanes) {
      F32 sum = {};
      for (int m = 0; m < streams; ++m) {
        const size_t at = (token * streams + m) * width + i;
        sum = fma(logistic(load_some<F32>(job.gates + at, width - i)), load_some<F32>(job.y + at, width - i), sum);
      }
      store_some(job.out + token * width + i, sum * (1.0f / streams), width - i);
    }
  });
}

void add_to_streams(const AddJob& job) {
  const int streams = job.streams;
  const int width = job.width;
  parallel(job.threads, job.tokens, [&](size_t token, int) {
    const float* result = job.result + token * width;
    for (int m = 0; m < streams; ++m) {
      float* __restrict x = job.x + (token * streams + m) * width;
      const float share = job.shares[token * streams + m];
      for (int i = 0; i < width; ++i) x[i] += share * result[i];
    }
  });
}

}  // namespace
}  // namespace jinfer
