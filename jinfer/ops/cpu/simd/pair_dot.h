// Byte products on x86 without VNNI. `multiply_pairs` gives 16-bit sums, which are added up for as many steps as
// cannot overflow and only then widened.
#pragma once

namespace jinfer {
namespace {

constexpr bool kSignedCodes = true, kFastShuffles = true;

INLINE U32 reflect(U32 codes, uint8_t sum, U32 flags, uint32_t mask) {
  const U8 sums = sum + U8{}, signed_sums = U8((mask & 0x80808080u) + U32{}) == 0 ? sums : -sums;  // bit 7 negates
  return magnitudes(U32(U8(codes) - U8(with_signs(I32(signed_sums), flags & mask))));
}

constexpr int code_limit(int max_code) {
  return max_code == 0 ? 0 : max_code <= 16 ? 16 : max_code <= 32 ? 32 : max_code <= 64 ? 64 : 127;
}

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
