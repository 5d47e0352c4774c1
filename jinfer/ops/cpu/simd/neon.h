// NEON with the dot-product extension.
#pragma once

#include <arm_neon.h>

#include "four_lanes.h"

namespace jinfer {
namespace {

constexpr int kTilePanels = 2, kTileTokens = 6, kAccumulators = 24;
constexpr bool kSignedCodes = true;

INLINE F32 fma(F32 a, F32 b, F32 c) { return F32(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b))); }

INLINE F32 from_half(U32 bits) { return F32(vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(uint32x4_t(bits))))); }
INLINE F32 load_halves(const void* from) { return F32(vcvt_f32_f16(load<float16x4_t>(from))); }
INLINE void store_halves(void* to, F32 value) { store(to, vcvt_f16_f32(float32x4_t(value))); }

template <int kMaxCode>
struct Dot {
  I32 sum;

  INLINE void add(int, U32 codes, I32 x) { sum = I32(vdotq_s32(int32x4_t(sum), int8x16_t(codes), int8x16_t(x))); }
  INLINE I32 total(int) const { return sum; }
};

}  // namespace
}  // namespace jinfer
