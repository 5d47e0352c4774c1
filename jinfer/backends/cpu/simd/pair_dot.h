// Byte products on x86 without VNNI. `multiply_pairs` gives 16-bit sums, which are added up for a run of steps and only
// then widened. They may wrap around on the way, as long as the run's own result fits.
#pragma once

namespace jinfer {
namespace {

constexpr bool kSignedCodes = true;
constexpr bool kFastShuffles = true;

INLINE U32 reflect(U32 codes, uint8_t sum, U32 flags, uint32_t mask) {
  const U8 sums = sum + U8{};
  const U8 signed_sums = U8((mask & 0x80808080u) + U32{}) == 0 ? sums : -sums;  // bit 7 negates
  return magnitudes(U32(U8(codes) - U8(with_signs(I32(signed_sums), flags & mask))));
}

constexpr int run_steps(int largest) { return largest <= 16 ? 8 : largest <= 32 ? 4 : largest <= 64 ? 2 : 1; }
constexpr int32_t start_of(int low, int high) { return uint16_t(low) | uint32_t(high) << 16; }

template <bool kSigned>
struct Dot {
  I32 sum;

  INLINE void add(U32 codes, I32 x) {
    if (kSigned) sum += widen(multiply_pairs(magnitudes(codes), with_signs(x, codes)));
    else sum = I32(U16(sum) + U16(multiply_pairs(codes, x)));
    asm("" : "+x"(sum));  // keeps the compiler from regrouping the sums into a tree that spills
  }
  INLINE I32 total() const { return kSigned ? sum : widen(I16(sum)); }
};

}  // namespace
}  // namespace jinfer
