// Byte products on x86 without VNNI. `multiply_pairs` gives 16-bit sums, which are added up for as many steps as
// cannot overflow and only then widened.
#pragma once

namespace jinfer {
namespace {

constexpr bool kSignedCodes = true;

template <int kMaxCode>
struct Dot {
  static constexpr int kRun = kMaxCode ? 32767 / (2 * 127 * kMaxCode) : 1;
  I32 sum;
  I16 run = {};

  INLINE void add(int step, U32 codes, I32 x) {
    const I16 pairs = kMaxCode ? multiply_pairs(codes, x) : multiply_pairs(magnitudes(codes), with_signs(x, codes));
    run = step % kRun ? run + pairs : pairs;
    if ((step + 1) % kRun == 0) sum += widen(run);
    asm("" : "+x"(run));  // keeps the compiler from regrouping the sums into a tree that spills
    if (kRun == 1) asm("" : "+x"(sum));
  }
  INLINE I32 total(int steps) const { return steps % kRun ? sum + widen(run) : sum; }
};

}  // namespace
}  // namespace jinfer
