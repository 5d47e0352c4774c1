// NEON with the dot-product extension.
#pragma once

#include <arm_neon.h>

#include "four_lanes.h"

namespace jinfer {
namespace {

constexpr int kPassTokens = 4;
constexpr int kTilePanels = 2;
constexpr int kTileTokens = 6;
constexpr int kAccumulators = 24;
constexpr bool kSignedCodes = true;
constexpr bool kFastShuffles = true;

INLINE F32 fma(F32 a, F32 b, F32 c) { return F32(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b))); }

INLINE F32 from_half(U32 bits) { return F32(vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(uint32x4_t(bits))))); }
INLINE void from_halves(U32 bits, F32& low, F32& high) { low = from_half(bits), high = from_half(bits >> 16); }
INLINE F32 load_halves(const void* from) { return F32(vcvt_f32_f16(load<float16x4_t>(from))); }
INLINE void store_halves(void* to, F32 value) { store(to, vcvt_f16_f32(float32x4_t(value))); }

INLINE U32 shuffle_bytes(U32 table, U32 indices) { return U32(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices))); }

INLINE U32 reflect(U32 codes, uint8_t sum, U32 flags, uint32_t mask) {
  const uint8x16_t set = vtstq_u8(uint8x16_t(flags), uint8x16_t(mask + U32{}));
  return U32(vabdq_u8(uint8x16_t(codes), set & sum));
}

constexpr int run_steps(int) { return 8; }
constexpr int32_t start_of(int low, int high) { return low + high; }

template <bool kSigned>
struct Dot {
  I32 sum;

  INLINE void add(U32 codes, I32 x) { sum = I32(vdotq_s32(int32x4_t(sum), int8x16_t(codes), int8x16_t(x))); }
  INLINE I32 total() const { return sum; }
};

}  // namespace
}  // namespace jinfer
