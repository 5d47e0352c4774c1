// Activations in the form that a weight format multiplies with, and that multiplication for one group of columns.
#pragma once

#include "formats.h"

namespace jinfer {
namespace {

// 32 activations, as scale * code.
struct QuantizedInput {
  int8_t codes[kGroup];
  float scale;
  union {
    int32_t start;      // -kZero times the sum of a part's codes: a dot product that starts here has the zero removed
    float negated_sum;  // of a part's codes, for formats with mins
  } parts[2];
};

struct FloatInput {
  float values[kGroup];
};

template <bool kQuantized>
struct InputOf {
  using Type = FloatInput;
};
template <>
struct InputOf<true> {
  using Type = QuantizedInput;
};
template <class Coding>
using Input = typename InputOf<Coding::kQuantized>::Type;

template <int kZero, int kParts, bool kMins, int kPlanes>
INLINE void quantize(const float* x, QuantizedInput& out) {
  constexpr int kVectors = kGroup / kLanes, kPerPart = kVectors / kParts;
  I32 magnitudes = {};  // compared as integers, so that a NaN wins and reaches the result
  UNROLL for (int i = 0; i < kVectors; ++i) magnitudes = max(magnitudes, load<I32>(x + i * kLanes) & 0x7fffffff);
  const int32_t largest_bits = max_lanes<int32_t>(magnitudes);
  const float largest = load<float>(&largest_bits), inverse = largest > 1e-30f ? 127 / largest : 0;
  out.scale = largest * (1 / 127.0f);
  int8_t ordered[kGroup];
  UNROLL for (int part = 0; part < kParts; ++part) {
    I32 sums = {};
    UNROLL for (int i = part * kPerPart; i < (part + 1) * kPerPart; ++i) {
      const I32 codes = round_to_int(load<F32>(x + i * kLanes) * inverse);
      store(ordered + i * kLanes, __builtin_convertvector(codes, Vector<int8_t, kLanes>::Type));
      sums += I32(U32(codes) << 24) >> 24;  // as stored: a NaN's code can be anything, and must not overflow this
    }
    if (kMins) out.parts[part].negated_sum = -sum_lanes<int32_t>(sums);
    if (kZero) out.parts[part].start = -kZero * sum_lanes<int32_t>(sums);
  }
  UNROLL for (int i = 0; i < kGroup; ++i) out.codes[i] = ordered[column_of(i, kPlanes)];
}

// Adds one group of columns to the sums of kPanels panels for kTokens tokens, whose inputs lie `stride` apart.
// This alone fixes the order of a matmul's arithmetic, for every shape of tile.
template <class Coding, int kPanels, int kTokens>
INLINE void accumulate(const typename Coding::Group* groups, const Input<Coding>* x, size_t stride,
                       F32 (&sums)[kTokens][kPanels]) {
#define EACH UNROLL for (int t = 0; t < kTokens; ++t) UNROLL for (int p = 0; p < kPanels; ++p)
  F32 terms[kTokens][kPanels] = {};
  if constexpr (Coding::kQuantized) {
    constexpr int kSteps = kGroup / 4 / Coding::kParts;
    UNROLL for (int part = 0; part < Coding::kParts; ++part) {
      Dot<Coding::kMaxCode> dots[kTokens][kPanels];
      EACH dots[t][p].sum = splat(Coding::kHasZero ? x[t * stride].parts[part].start : 0);
      UNROLL for (int step = 0; step < kSteps; ++step) {
        const int word = part * kSteps + step;
        EACH dots[t][p].add(step, groups[p].codes[word], splat(load<int32_t>(x[t * stride].codes + 4 * word)));
      }
      EACH {
        const F32 dot = to_float(dots[t][p].total(kSteps)), scale = groups[p].factors[part];
        terms[t][p] = part ? fma(dot, scale, terms[t][p]) : dot * scale;
        if constexpr (Coding::kMins) {
          const F32 min = groups[p].factors[Coding::kParts + part];
          terms[t][p] = fma(min, splat(x[t * stride].parts[part].negated_sum), terms[t][p]);
        }
        if (part == Coding::kParts - 1) sums[t][p] = fma(terms[t][p], splat(x[t * stride].scale), sums[t][p]);
      }
    }
  } else {
    // Short runs, so that one token does not wait on a single chain of additions.
    const auto add_run = [&](int first) LAMBDA {
      EACH terms[t][p] = groups[p].values[first] * x[t * stride].values[first];
      UNROLL for (int i = first + 1; i < first + 8; ++i) {
        EACH terms[t][p] = fma(groups[p].values[i], splat(x[t * stride].values[i]), terms[t][p]);
      }
      EACH sums[t][p] += terms[t][p];
    };
    if constexpr (kPanels == 1) {  // whose values are in registers, which a loop cannot index
      UNROLL for (int first = 0; first < kGroup; first += 8) add_run(first);
    } else {
      ROLLED for (int first = 0; first < kGroup; first += 8) add_run(first);
    }
  }
#undef EACH
}

}  // namespace
}  // namespace jinfer
