// Signed codes with half the multiplications, by Winograd's identity: a x + b y = (a + y)(b + x) - a b - x y.
//
// AVX2 takes two multiplying instructions for 32 signed bytes, and Zen 1 and 2 have one unit for those. This takes one
// and more additions, which is a seventh faster on Zen 2. LLVM's model has it slower on Zen 3. The sums are the same.
#pragma once

#include "activations.h"
#include "../simd/word_dot.h"

namespace jinfer {
namespace {

// The form that a coding's tiles may take instead.
template <class Coding>
struct Crossed {
  using Group = typename Coding::Group;
  static constexpr bool kExists = false;
};

#if JINFER_LANES == 8
using SignedCoding = ByteCoding<true, 8, false, 1, false, 0>;

INLINE I32 even_bytes(I32 bytes) { return I32(I16(U16(bytes) << 8) >> 8); }
INLINE I32 odd_bytes(I32 bytes) { return I32(I16(bytes) >> 8); }

template <>
struct Crossed<SignedCoding> : SignedCoding {
  static constexpr bool kExists = true;

  struct Group {
    I32 even[kGroup / 4], odd[kGroup / 4];  // 16 bits for each code
    I32 start;                              // minus the sum of a b
    F32 factors[1];

    INLINE void operator=(const SignedCoding::Group& group) {
      I32 products = {};
      UNROLL for (int i = 0; i < kGroup / 4; ++i) {
        const I32 a = even_bytes(I32(group.codes[i]));
        const I32 b = odd_bytes(I32(group.codes[i]));
        even[i] = a;
        odd[i] = b;
        products = add_word_pairs(products, a, b);
      }
      start = -products;
      factors[0] = group.factors[0];
    }
  };

  // For few tokens, widening the weights costs more than it saves.
  static bool pays(int tokens) { return tokens > 12 && __builtin_cpu_is("amdfam17h"); }

  // Keeps minus the sum of x y in a place that signed codes leave free.
  static INLINE void prepare(Input<SignedCoding>& input) {
    const I32 codes = load<I32>(input.codes);
    input.extras[0].start = -sum_lanes<int32_t>(add_word_pairs(I32{}, even_bytes(codes), odd_bytes(codes)));
  }
};

template <int kPanels, int kTokens>
INLINE void dot_products(const Crossed<SignedCoding>::Group* groups, const Input<Crossed<SignedCoding>>* x,
                         size_t stride, int, I32 (&dots)[kTokens][kPanels]) {
  I32 even[kTokens], odd[kTokens];
  UNROLL for (int t = 0; t < kTokens; ++t) {
    const I32 codes = load<I32>(x[t * stride].codes);
    even[t] = even_bytes(codes);
    odd[t] = odd_bytes(codes);
  }
  asm("" : "+m"(even), "+m"(odd));  // a load broadcasts for less than a shuffle does
  EACH dots[t][p] = groups[p].start + x[t * stride].extras[0].start;
  UNROLL for (int i = 0; i < kGroup / 4; ++i) EACH {
    const I16 first = I16(groups[p].even[i]) + I16(splat(odd[t][i]));
    const I16 second = I16(groups[p].odd[i]) + I16(splat(even[t][i]));
    dots[t][p] = add_word_pairs(dots[t][p], I32(first), I32(second));
    asm volatile("" : "+x"(dots[t][p]));  // keeps the compiler from regrouping the sums
  }
}
#endif

}  // namespace
}  // namespace jinfer
