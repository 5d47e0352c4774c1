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
    for (int s = 0; s < job_.span_count; ++s) {
      if (job_.spans[s].count) {
        spans = s + 1;
        tokens_ = max<size_t>(tokens_, job_.spans[s].row + job_.spans[s].count);
      }
    }
    const size_t convolved = whole_lines((tokens_ * channels_ + size_) * sizeof(float));
    const size_t each = whole_lines(size_ * sizeof(Strip) + 2 * tokens_ * sizeof(float));
    uint8_t* memory = scratch(convolved + job_.threads * each);
    convolved_ = reinterpret_cast<float*>(memory);
    zeros_ = static_cast<float*>(memset(convolved_ + tokens_ * channels_, 0, size_ * sizeof(float)));
    // The spans vary fastest, so that each thread's share holds as much of the long ones as of the empty.
    parallel(job_.threads, spans * heads_, [&](int task, int) {
      if (const Span span = job_.spans[task % spans]; span.count) convolve(span, task / spans);
    });
    parallel(job_.threads, spans * job_.value_heads, [&](int task, int thread) {
      const Span span = job_.spans[task % spans];
      if (span.count) recur(span, task / spans, memory + convolved + thread * each);
    });
  }

 private:
  // The state's columns are independent, so a strip of them goes through all the tokens while it is in the cache.
  static constexpr int kVectors = 2;
  struct Strip {
    F32 columns[kVectors];
  };

  float* convolved(int head, int row) const { return convolved_ + (head * tokens_ + row) * size_; }

  static size_t slot_of(Span span) { return span.slot < 0 ? ~span.slot : span.slot; }

  void convolve(Span span, int head) const {
    const int kept = job_.taps - 1;
    float* window = job_.windows + slot_of(span) * kept * channels_ + head * size_;
    const auto input = [&](int t) -> const float* {
      if (t >= 0) return job_.mixed + (span.row + t) * channels_ + head * size_;
      return span.position ? window + (kept + t) * channels_ : zeros_;
    };
    const bool needed = job_.out || head >= job_.key_heads;  // the state does not depend on the queries
    for (int t = 0; t < span.count && needed; ++t) {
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
    if (span.slot < 0) return;
    for (int j = 0; j < kept; ++j) memcpy(window + j * channels_, input(span.count - kept + j), size_ * sizeof(float));
  }

  void recur(Span span, int head, uint8_t* memory) const {
    Strip* strip = reinterpret_cast<Strip*>(memory);
    float* decays = reinterpret_cast<float*>(strip + size_);
    float* betas = decays + span.count;
    for (int t = 0; t < span.count; ++t) {
      const size_t at = size_t(span.row + t) * job_.value_heads + head;
      const float alpha = job_.alpha[at] + job_.alpha_bias[head];
      decays[t] = __builtin_expf(job_.decay[head] * (alpha > 20 ? alpha : __builtin_log1pf(__builtin_expf(alpha))));
      betas[t] = 1 / (1 + __builtin_expf(-job_.beta[at]));
    }

    float* state = job_.states + (slot_of(span) * job_.value_heads + head) * size_ * size_;
    for (int i = 0; i < size_ * size_; i += 16) prefetch(state + i);
    const float* q = convolved(head % job_.key_heads, span.row);
    const float* k = convolved(job_.key_heads + head % job_.key_heads, span.row);
    float* values = convolved(2 * job_.key_heads + head, span.row);  // each becomes its token's output
    for (int first = 0; first < size_; first += kVectors * kLanes) {
      const int width = min(kVectors * kLanes, size_ - first);
      if (job_.out) advance<true>(span, state + first, width, q, k, values + first, decays, betas, strip);
      else advance<false>(span, state + first, width, q, k, values + first, decays, betas, strip);
    }

    for (int t = 0; t < span.count && job_.out; ++t) {
      const size_t at = (size_t(span.row + t) * job_.value_heads + head) * size_;
      normalise(values + t * size_, size_, job_.norm, job_.out + at);
      for (int i = 0; i < size_; i += kLanes) {
        const F32 z = load_some<F32>(job_.gate + at + i, size_ - i);
        const F32 gate = job_.sigmoid_gate ? 1.0f / (1.0f + exp(-z)) : silu(z);
        store_some(job_.out + at + i, load_some<F32>(job_.out + at + i, size_ - i) * gate, size_ - i);
      }
    }
  }

  // S = decay S; S += k (beta (v - S'k))'; v = S'q, for `width` columns. One sweep also takes the next token's S'k.
  template <bool kOutput>
  void advance(Span span, float* state, int width, const float* q, const float* k, float* v, const float* decays,
               const float* betas, Strip* strip) const {
#define EACH UNROLL for (int c = 0; c < kVectors; ++c)
    const int size = size_;
    const int count = span.count;
    const auto lanes = [width](int c) LAMBDA { return max(0, width - c * kLanes); };
    F32 recalled[kVectors] = {};
    for (int i = 0; i < size; ++i) {
      EACH strip[i].columns[c] = span.position ? load_some<F32>(state + i * size + c * kLanes, lanes(c)) : F32{};
      EACH recalled[c] = fma(splat(k[i]), strip[i].columns[c], recalled[c]);
    }
    for (int t = 0; t < count; ++t, q += size, k += size, v += size) {
      const F32 decay = splat(decays[t]);
      const float* next_k = t + 1 < count ? k + size : k;
      F32 change[kVectors], out[kVectors] = {};
      EACH change[c] = (load_some<F32>(v + c * kLanes, lanes(c)) - decay * recalled[c]) * betas[t];
      EACH recalled[c] = F32{};
      for (int i = 0; i < size; ++i) {
        const F32 key = splat(k[i]);
        const F32 next_key = splat(next_k[i]);
        EACH {
          const F32 updated = strip[i].columns[c] = fma(key, change[c], strip[i].columns[c] * decay);
          if constexpr (kOutput) out[c] = fma(splat(q[i]), updated, out[c]);
          recalled[c] = fma(next_key, updated, recalled[c]);
        }
      }
      if constexpr (kOutput) EACH store_some(v + c * kLanes, out[c], lanes(c));
    }
    if (span.slot < 0) return;
    for (int i = 0; i < size; ++i) EACH store_some(state + i * size + c * kLanes, strip[i].columns[c], lanes(c));
#undef EACH
  }

  const DeltaJob& job_;
  const int size_, heads_;  // of queries, keys and values together
  const size_t channels_;
  size_t tokens_ = 0;             // with the gaps between spans
  float* convolved_ = nullptr;    // [heads, tokens, size]
  const float* zeros_ = nullptr;  // [size]: the inputs before position 0
};

void delta_net(const DeltaJob& job) { DeltaNet(job).run(); }

}  // namespace
}  // namespace jinfer
