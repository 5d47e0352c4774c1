// The gated delta net: a causal convolution, the recurrence of each head, then a gated norm.
//
// One token or many take the same steps in the same order, so the bits do not depend on where a prompt is cut.
#pragma once

#include "threads.h"
#include "vectors.h"

namespace jinfer {
namespace {

class DeltaNet {
 public:
  explicit DeltaNet(const DeltaJob& job)
      : job_(job), size_(job.size), heads_(2 * job.key_heads + job.value_heads), channels_(size_t(heads_) * size_) {}

  void run() {
    int spans = 0;
    for (; spans < job_.span_count && job_.spans[spans].count; ++spans) tokens_ += job_.spans[spans].count;
    const size_t convolved = whole_lines(tokens_ * channels_ * sizeof(float));
    const size_t each = whole_lines(size_ * sizeof(Strip) + 2 * tokens_ * sizeof(float));
    uint8_t* memory = scratch(convolved + job_.threads * each);
    convolved_ = reinterpret_cast<float*>(memory);
    parallel(job_.threads, spans * heads_, [&](int task, int) { convolve(job_.spans[task / heads_], task % heads_); });
    parallel(job_.threads, spans * job_.value_heads, [&](int task, int thread) {
      recur(job_.spans[task / job_.value_heads], task % job_.value_heads, memory + convolved + thread * each);
    });
  }

 private:
  // The state's columns are independent, so a strip of them goes through all the tokens while it is in the cache.
  static constexpr int kVectors = 2;
  struct Strip {
    F32 columns[kVectors];
  };

  float* convolved(int head, int row) const { return convolved_ + (head * tokens_ + row) * size_; }

  void convolve(Span span, int head) const {
    const int kept = job_.taps - 1;
    float* window = job_.windows + size_t(span.slot) * kept * channels_ + head * size_;
    const auto input = [&](int t) {
      return t < 0 ? window + (kept + t) * channels_ : job_.mixed + (span.row + t) * channels_ + head * size_;
    };
    for (int j = 0; j < kept && span.position == 0; ++j) memset(window + j * channels_, 0, size_ * sizeof(float));
    for (int t = 0; t < span.count; ++t) {
      float* out = convolved(head, span.row + t);
      F32 squares = {};
      for (int i = 0; i < size_; i += kLanes) {
        F32 sum = {};
        for (int j = 0; j <= kept; ++j) {
          const F32 weight = load_some<F32>(job_.convolution + j * channels_ + head * size_ + i, size_ - i);
          sum = fma(weight, load_some<F32>(input(t - kept + j) + i, size_ - i), sum);
        }
        sum = silu(sum);
        squares = fma(sum, sum, squares);
        store_some(out + i, sum, size_ - i);
      }
      if (head >= 2 * job_.key_heads) continue;
      const float length = __builtin_sqrtf(sum_lanes<float>(squares) + job_.norm.epsilon);
      const float factor = 1 / (head < job_.key_heads ? length * __builtin_sqrtf(size_) : length);
      for (int i = 0; i < size_; ++i) out[i] *= factor;
    }
    for (int j = 0; j < kept; ++j) memcpy(window + j * channels_, input(span.count - kept + j), size_ * sizeof(float));
  }

  void recur(Span span, int head, uint8_t* memory) const {
    Strip* strip = reinterpret_cast<Strip*>(memory);
    float *decays = reinterpret_cast<float*>(strip + size_), *betas = decays + span.count;
    for (int t = 0; t < span.count; ++t) {
      const size_t at = size_t(span.row + t) * job_.value_heads + head;
      const float alpha = job_.alpha[at] + job_.alpha_bias[head];
      decays[t] = __builtin_expf(job_.decay[head] * (alpha > 20 ? alpha : __builtin_log1pf(__builtin_expf(alpha))));
      betas[t] = 1 / (1 + __builtin_expf(-job_.beta[at]));
    }

    float* state = job_.states + (size_t(span.slot) * job_.value_heads + head) * size_ * size_;
    if (span.position == 0) memset(state, 0, sizeof(float) * size_ * size_);
    for (int i = 0; i < size_ * size_; i += 16) prefetch(state + i);
    const float* q = convolved(head % job_.key_heads, span.row);
    const float* k = convolved(job_.key_heads + head % job_.key_heads, span.row);
    float* values = convolved(2 * job_.key_heads + head, span.row);  // each becomes its token's output
    for (int first = 0; first < size_; first += kVectors * kLanes) {
      advance(state + first, min(kVectors * kLanes, size_ - first), q, k, values + first, decays, betas, span.count,
              strip);
    }

    for (int t = 0; t < span.count; ++t) {
      const size_t at = (size_t(span.row + t) * job_.value_heads + head) * size_;
      normalise(values + t * size_, size_, job_.norm, job_.out + at);
      for (int i = 0; i < size_; i += kLanes) {
        const F32 gate = silu(load_some<F32>(job_.gate + at + i, size_ - i));
        store_some(job_.out + at + i, load_some<F32>(job_.out + at + i, size_ - i) * gate, size_ - i);
      }
    }
  }

  // S = decay S; S += k (beta (v - S'k))'; v = S'q, for `width` columns. One sweep also takes the next token's S'k.
  void advance(float* state, int width, const float* q, const float* k, float* v, const float* decays,
               const float* betas, int count, Strip* strip) const {
#define EACH UNROLL for (int c = 0; c < kVectors; ++c)
    const int size = size_;
    const auto lanes = [width](int c) LAMBDA { return max(0, width - c * kLanes); };
    F32 recalled[kVectors] = {};
    for (int i = 0; i < size; ++i) {
      EACH strip[i].columns[c] = load_some<F32>(state + i * size + c * kLanes, lanes(c));
      EACH recalled[c] = fma(splat(k[i]), strip[i].columns[c], recalled[c]);
    }
    for (int t = 0; t < count; ++t, q += size, k += size, v += size) {
      const F32 decay = splat(decays[t]);
      const float* next_k = t + 1 < count ? k + size : k;
      F32 change[kVectors], out[kVectors] = {};
      EACH change[c] = (load_some<F32>(v + c * kLanes, lanes(c)) - decay * recalled[c]) * betas[t];
      EACH recalled[c] = F32{};
      for (int i = 0; i < size; ++i) {
        const F32 key = splat(k[i]), query = splat(q[i]), next_key = splat(next_k[i]);
        EACH {
          const F32 updated = strip[i].columns[c] = fma(key, change[c], strip[i].columns[c] * decay);
          out[c] = fma(query, updated, out[c]);
          recalled[c] = fma(next_key, updated, recalled[c]);
        }
      }
      EACH store_some(v + c * kLanes, out[c], lanes(c));
    }
    for (int i = 0; i < size; ++i) EACH store_some(state + i * size + c * kLanes, strip[i].columns[c], lanes(c));
#undef EACH
  }

  const DeltaJob& job_;
  const int size_, heads_;  // of queries, keys and values together
  const size_t channels_;
  size_t tokens_ = 0;
  float* convolved_ = nullptr;  // [heads, tokens, size]
};

void delta_net(const DeltaJob& job) { DeltaNet(job).run(); }

}  // namespace
}  // namespace jinfer
