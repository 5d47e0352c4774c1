// Activations in the form that a weight format multiplies with, and that multiplication for one group of columns.
#pragma once

#include "../formats.h"

namespace jinfer {
namespace {

// 32 activations, as scale * code.
template <class Coding, bool = Coding::kQuantized>
struct Input {
  static constexpr int kFirstSum = Coding::kStarts * Coding::kRuns;
  int8_t codes[kGroup];
  float scale;
  union {
    int32_t start;      // of each run
    float negated_sum;  // of each part's codes, for formats with mins
  } extras[max(1, kFirstSum + Coding::kMins * Coding::kParts)];
};

template <class Coding>
struct Input<Coding, false> {
  float values[kGroup];
};

struct PairSums {
  int low, high;
};

// Over some words of codes, the sum of the first two bytes of each, and that of the other two.
template <int kWords>
INLINE PairSums sum_pairs(const int8_t* codes) {
  static_assert(kWords % 2 == 0);
  constexpr uint64_t kHalves = 0x0001000100010001;
  uint64_t sums = 0;
  UNROLL for (int i = 0; i < kWords / 2; ++i) {
    const uint64_t raised = load<uint64_t>(codes + 8 * i) ^ 0x8080 * kHalves;
    sums += (raised & 0xff * kHalves) + (raised >> 8 & 0xff * kHalves);
  }
  sums += sums >> 32;
  return {uint16_t(sums) - 256 * kWords, uint16_t(sums >> 16) - 256 * kWords};
}

INLINE float largest_magnitude(const float* x) {
  I32 magnitudes = {};  // compared as integers, so that a NaN wins and reaches the result
  UNROLL for (int i = 0; i < kGroup; i += kLanes) magnitudes = max(magnitudes, load<I32>(x + i) & 0x7fffffff);
  const int32_t bits = max_lanes<int32_t>(magnitudes);
  return load<float>(&bits);
}

template <class Coding, int kZero, int kPlanes>
INLINE void quantize(const float* x, float largest, Input<Coding>& out) {
  constexpr int kSteps = kGroup / 4 / Coding::kParts;
  constexpr int kCentre = kZero + Coding::kCentre;
  const float inverse = largest > 1e-30f ? 127 / largest : 0;
  out.scale = largest * (1 / 127.0f);
  int32_t wide[kGroup];
  int8_t ordered[kGroup];
  UNROLL for (int i = 0; i < kGroup; i += kLanes) store(wide + i, round_to_int(load<F32>(x + i) * inverse));
  ROLLED for (int i = 0; i < kGroup; ++i) ordered[i] = wide[i];  // GCC vectorises this, but not a vector's conversion
  UNROLL for (int i = 0; i < kGroup; ++i) out.codes[i] = ordered[column_of(i, kPlanes)];
  UNROLL for (int run = 0; run < Coding::kStarts * Coding::kRuns; ++run) {
    const PairSums sums = sum_pairs<Coding::kRun>(out.codes + 4 * Coding::kRun * run);
    out.extras[run].start = start_of(-kCentre * sums.low, -kCentre * sums.high);
  }
  UNROLL for (int part = 0; part < Coding::kMins * Coding::kParts; ++part) {
    const PairSums sums = sum_pairs<kSteps>(out.codes + 4 * kSteps * part);
    out.extras[Input<Coding>::kFirstSum + part].negated_sum = -sums.low - sums.high;
  }
}

#define EACH UNROLL for (int t = 0; t < kTokens; ++t) UNROLL for (int p = 0; p < kPanels; ++p)

// The products of the codes in one part of a group.
template <class Group, class Coding, int kPanels, int kTokens>
INLINE void dot_products(const Group* groups, const Input<Coding, true>* x, size_t stride, int part,
                         I32 (&dots)[kTokens][kPanels]) {
  constexpr int kRuns = Coding::kRuns / Coding::kParts;
  UNROLL for (int run = part * kRuns; run < (part + 1) * kRuns; ++run) {
    Dot<Coding::kSigned> runs[kTokens][kPanels];
    EACH runs[t][p].sum = splat(Coding::kStarts ? x[t * stride].extras[run].start : 0);
    UNROLL for (int word = run * Coding::kRun; word < (run + 1) * Coding::kRun; ++word) {
      EACH runs[t][p].add(groups[p].codes[word], splat(load<int32_t>(x[t * stride].codes + 4 * word)));
    }
    EACH dots[t][p] += runs[t][p].total();
  }
}

// Adds one group of columns to the sums of kPanels panels for kTokens tokens, whose inputs lie `stride` apart.
// This alone fixes the order of a matmul's arithmetic, for every shape of tile.
template <class Coding, int kPanels, int kTokens>
INLINE void accumulate(const typename Coding::Group* groups, const Input<Coding>* x, size_t stride,
                       F32 (&sums)[kTokens][kPanels]) {
  F32 terms[kTokens][kPanels] = {};
  if constexpr (Coding::kQuantized) {
    UNROLL for (int part = 0; part < Coding::kParts; ++part) {
      I32 dots[kTokens][kPanels] = {};
      dot_products(groups, x, stride, part, dots);
      EACH {
        const F32 dot = to_float(dots[t][p]);
        const F32 scale = groups[p].factors[part];
        terms[t][p] = part ? fma(dot, scale, terms[t][p]) : dot * scale;
        if constexpr (Coding::kMins) {
          F32 min = groups[p].factors[Coding::kParts + part];
          if (Coding::kCentre) min = fma(scale, splat(-float(Coding::kCentre)), min);
          terms[t][p] = fma(min, splat(x[t * stride].extras[Input<Coding>::kFirstSum + part].negated_sum), terms[t][p]);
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
}

}  // namespace
}  // namespace jinfer
