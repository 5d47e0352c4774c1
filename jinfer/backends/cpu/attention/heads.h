// What comes before and after attention, dense or sparse: norms, RoPE, the store of keys and values, and the gate.
#pragma once

#include "pages.h"

namespace jinfer {
namespace {

// `angles` has the cosines of the pairs, then their sines.
inline void rotate(float* __restrict x, const float* angles, int pairs, bool interleaved) {
  const float* cos = angles;
  const float* sin = cos + pairs;
  const auto turn = [&](int i, float& first, float& second) LAMBDA {
    const float a = first;
    const float b = second;
    first = a * cos[i] - b * sin[i];
    second = a * sin[i] + b * cos[i];
  };
  if (interleaved) for (int i = 0; i < pairs; ++i) turn(i, x[2 * i], x[2 * i + 1]);
  else for (int i = 0; i < pairs; ++i) turn(i, x[i], x[i + pairs]);
}

// The index of one KV head's part of a page, among those of all pages.
inline size_t head_page(const AttentionJob& job, size_t span, int kv_head, int position) {
  return size_t(job.pages[span * job.pages_per_span + position / kPageTokens]) * job.kv_heads + kv_head;
}

inline void normalise_and_rotate(const AttentionJob& job, const float* head, Norm norm, size_t token, float* out) {
  normalise(head, job.head_size, norm, out);
  rotate(out, job.rotation + token * 2 * job.pairs, job.pairs, job.interleaved);
}

// Stores the new keys and values of one KV head. `key` is scratch memory for one key.
template <class Keys>
void store_new(const AttentionJob& job, const Keys& keys, const Pages<false>& values, int kv_head, float* key) {
  for (int s = 0; s < job.span_count; ++s) {
    for (int i = 0; i < job.spans[s].count; ++i) {
      const int token = job.spans[s].row + i;
      const int position = job.spans[s].position + i;
      const int slot = position % kPageTokens;
      const size_t at = (size_t(token) * job.kv_heads + kv_head) * job.head_size;
      const size_t page = head_page(job, s, kv_head, position);
      normalise_and_rotate(job, job.k + at, job.k_norm, token, key);
      keys.write(keys[page].data, keys[page].scales, slot, key, job.head_size);
      values.write(values[page].data, values[page].scales, slot, job.v + at, job.head_size);
    }
  }
}

// The query comes out scaled, so that its product with a key is a score.
inline void read_query(const AttentionJob& job, size_t token, int head, float* query) {
  const int size = job.head_size;
  normalise_and_rotate(job, job.q + (token * job.heads + head) * size * (1 + job.gated), job.q_norm, token, query);
  const float scale = 1 / __builtin_sqrtf(size);
  for (int i = 0; i < size; ++i) query[i] *= scale;
}

// `sums` holds whole vectors, and `mass` is the sum of the weights that went into them.
inline void write_output(const AttentionJob& job, size_t token, int head, const float* sums, float mass) {
  const int size = job.head_size;
  const size_t offset = (token * job.heads + head) * size;
  const float factor = 1 / mass;
  for (int i = 0; i < size; i += kLanes) {
    F32 value = load<F32>(sums + i) * factor;
    if (job.gated) value /= 1.0f + exp(-load_some<F32>(job.q + 2 * offset + size + i, size - i));
    store_some(job.out + offset + i, value, size - i);
  }
}

}  // namespace
}  // namespace jinfer
