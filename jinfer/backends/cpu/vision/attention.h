// Attention in which every patch sees all, with a running softmax.
//
// Each query has a lane to itself, and keys and values are broadcast. So no sum or maximum crosses lanes, a head may
// have any size, and a query's result does not depend on those beside it.
#pragma once

#include "../attention/heads.h"
#include "../threads.h"
#include "jobs.h"

namespace jinfer {
namespace {

// The register tile: vectors of queries, by keys or by dimensions of the values.
constexpr int kQueryVectors = kAccumulators < 12 ? 2 : 3;
constexpr int kStrip = kAccumulators / kQueryVectors;
constexpr int kKeyBlock = 64;  // the keys whose scores are held at a time
static_assert(8 % kStrip == 0);

// 2 to the power of x, for an x up to 0; within 2 ulp, and exactly zero from -127 down.
INLINE F32 power_of_two(F32 x) {
  x = max(splat(-127.0f), x);  // in this order a NaN stays one
  const F32 shifted = x + (0x1.8p23f + 127);
  const F32 rest = x - (shifted - (0x1.8p23f + 127));
  static constexpr float kSeries[] = {0.00967550855f, 0.0555071327f, 0.240221197f, 0.693146968f, 1.00000007f};
  F32 series = splat(0.00132764719f);
  UNROLL for (float term : kSeries) series = fma(series, rest, splat(term));
  return series * F32(U32(shifted) << 23);
}

class VisionAttention {
 public:
  explicit VisionAttention(const VisionAttentionJob& job)
      : job_(job),
        size_(job.head_size),
        padded_(ceil_div(size_, kStrip) * kStrip),
        blocks_(ceil_div(job.patches, kKeyBlock)),
        head_floats_(size_t(ceil_div(job.patches, kStrip) * kStrip) * padded_) {}

  void run() const {
    const size_t thread_vectors = (2 * padded_ + kKeyBlock) * kQueryVectors + ceil_div(size_, kLanes);
    F32* memory = reinterpret_cast<F32*>(scratch(job_.threads * thread_vectors * sizeof(F32)));
    parallel(job_.threads, blocks_ * job_.heads, [&](int task, int thread) {
      float* row = reinterpret_cast<float*>(memory + thread * thread_vectors);
      arrange(task % job_.heads, task / job_.heads * kKeyBlock, row);
    });
    const int tiles = ceil_div(job_.patches, kQueryVectors * kLanes);
    parallel(job_.threads, job_.heads * tiles, [&](int task, int thread) {
      const int first = task % tiles * kQueryVectors * kLanes;
      with_constant<kQueryVectors>(min(kQueryVectors, ceil_div(job_.patches - first, kLanes)), [&](auto vectors) {
        attend<decltype(vectors)::value>(task / tiles, first, memory + thread * thread_vectors);
      });
    });
  }

 private:
  size_t offset_of(int patch, int head) const { return (size_t(patch) * job_.heads + head) * size_; }
  // A block's keys lie as [strip of keys, dimension, key], and its values as [strip of dimensions, key, dimension].
  float* keys_of(int head, size_t first) const { return job_.by_head + 2 * head * head_floats_ + first * padded_; }
  float* values_of(int head, size_t first) const { return keys_of(head, first) + head_floats_; }
  int keys_from(int first) const { return min(kKeyBlock, job_.patches - first); }

  const float* turned(const float* all, int patch, int head, float* __restrict out) const {
    const float* x = all + offset_of(patch, head);
    if (!job_.angles) return x;
    memcpy(out, x, size_ * sizeof(float));
    rotate(out, job_.angles + size_t(patch) * size_, size_ / 2, false);
    return out;
  }

  // Lays out one block of a head's keys and values in the order in which `attend` reads them.
  void arrange(int head, int first, float* row) const {
    const int count = keys_from(first);
    const int whole = ceil_div(count, kStrip) * kStrip;
    float* keys = keys_of(head, first);
    float* values = values_of(head, first);
    if (count != whole) memset(keys, 0, whole * padded_ * sizeof(float));
    if (size_ != padded_) memset(values, 0, whole * padded_ * sizeof(float));
    for (int i = 0; i < count; ++i) {
      const float* key = turned(job_.k, first + i, head, row);
      const float* value = job_.v + offset_of(first + i, head);
      float* strip = keys + i / kStrip * kStrip * padded_ + i % kStrip;
      for (int d = 0; d < size_; ++d) strip[d * kStrip] = key[d];
      int d = 0;
      float* own = values + i * kStrip;
      for (; d + kStrip <= size_; d += kStrip) memcpy(own + d * count, value + d, kStrip * sizeof(float));
      if (d < size_) memcpy(own + d * count, value + d, (size_ - d) * sizeof(float));
    }
  }

#define EACH_VECTOR UNROLL for (int v = 0; v < kVectors; ++v)
#define EACH UNROLL for (int s = 0; s < kStrip; ++s) EACH_VECTOR

  // sums[s][v] += the sum over i of numbers[i][s] * vectors[i][v]
  template <int kVectors>
  static INLINE void add_products(const float* numbers, const F32 (*vectors)[kVectors], int count,
                                  F32 (&sums)[kStrip][kVectors]) {
    do {
      EACH sums[s][v] = fma((*vectors)[v], splat(numbers[s]), sums[s][v]);
      numbers += kStrip, ++vectors;
    } while (--count);
  }

  template <int kVectors>
  __attribute__((noinline)) void attend(int head, int first_query, F32* memory) const {
    using Row = F32[kVectors];  // one number of each query
    const int size = size_;
    const int padded = padded_;
    const int count = min(kVectors * kLanes, job_.patches - first_query);
    Row* queries = reinterpret_cast<Row*>(memory);
    Row* totals = queries + padded;
    Row* scores = totals + padded;
    const auto at = [](Row* rows, int row, int query) -> float& { return reinterpret_cast<float*>(rows[row])[query]; };

    memset(memory, 0, 2 * padded * sizeof(Row));
    const float scale = 1.44269504f / __builtin_sqrtf(size);  // scores are logarithms to base 2
    for (int i = 0; i < count; ++i) {
      const float* query = turned(job_.q, first_query + i, head, &at(scores, kKeyBlock, 0));
      for (int d = 0; d < size; ++d) at(queries, d, i) = query[d] * scale;
    }

    Row top, mass = {};
    EACH_VECTOR top[v] = splat(-1e30f);
    for (int first = 0; first < job_.patches; first += kKeyBlock) {
      const int keys = keys_from(first);
      for (int key = 0; key < keys; key += kStrip) {
        F32 sums[kStrip][kVectors] = {};
        add_products(keys_of(head, first + key), queries, size, sums);
        EACH scores[key + s][v] = sums[s][v];
      }
      Row decay;
      soften(scores, keys, top, mass, decay);
      for (int d = 0; d < padded; d += kStrip) {
        F32 sums[kStrip][kVectors] = {};
        add_products(values_of(head, first) + d * keys, scores, keys, sums);
        EACH totals[d + s][v] = fma(totals[d + s][v], decay[v], sums[s][v]);
      }
    }

    EACH_VECTOR mass[v] = 1.0f / mass[v];
    for (int d = 0; d < size; ++d) EACH_VECTOR totals[d][v] *= mass[v];
    for (int i = 0; i < count; ++i) {
      float* out = job_.out + offset_of(first_query + i, head);
      for (int d = 0; d < size; ++d) out[d] = at(totals, d, i);
    }
  }

  // Turns a block's scores into weights. `decay` is what the weights of the blocks before it shrink by.
  template <int kVectors>
  static INLINE void soften(F32 (*scores)[kVectors], int keys, F32 (&top)[kVectors], F32 (&mass)[kVectors],
                            F32 (&decay)[kVectors]) {
    F32 highest[kVectors], added[kVectors] = {};
    EACH_VECTOR highest[v] = top[v];
    for (int key = 0; key < keys; ++key) EACH_VECTOR highest[v] = max(highest[v], scores[key][v]);
    for (int key = 0; key < keys; ++key) {
      EACH_VECTOR added[v] += scores[key][v] = power_of_two(scores[key][v] - highest[v]);
    }
    EACH_VECTOR {
      decay[v] = power_of_two(top[v] - highest[v]);
      mass[v] = fma(mass[v], decay[v], added[v]);
      top[v] = highest[v];
    }
  }

#undef EACH
#undef EACH_VECTOR

  const VisionAttentionJob& job_;
  const int size_, padded_, blocks_;
  const size_t head_floats_;
};

void vision_attention(const VisionAttentionJob& job) { VisionAttention(job).run(); }

}  // namespace
}  // namespace jinfer
