// Floating point for processors with neither FMA nor F16 conversions.
#pragma once

namespace jinfer {
namespace {

INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

INLINE F32 from_half(U32 bits) {
  const I32 magnitude = I32(bits & 0x7fff);
  const I32 normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7c00) & (112 << 23));
  const I32 denormal = I32(to_float(magnitude) * 0x1p-24f);
  return F32(U32(magnitude < 0x400 ? denormal : normal) | (bits & 0x8000) << 16);
}

INLINE void from_halves(U32 bits, F32& low, F32& high) { low = from_half(bits), high = from_half(bits >> 16); }

INLINE F32 load_halves(const void* from) { return from_half(__builtin_convertvector(load<Halves>(from), U32)); }

INLINE void store_halves(void* to, F32 value) {
  const I32 magnitude = I32(value) & 0x7fffffff;
  const I32 normal = I32(U32(magnitude) - (112 << 23) + 0xfff + U32(magnitude >> 13 & 1)) >> 13;
  const I32 denormal = I32(F32(magnitude) + 0.5f) & 0x7ff;  // the last place of a half is 2^-24 there
  const I32 special = 0x7c00 | ((magnitude > 0x7f800000) & 0x200);
  const I32 bits = magnitude < (113 << 23) ? denormal : magnitude < (143 << 23) ? normal : special;
  store(to, __builtin_convertvector(bits | (I32(value) >> 16 & 0x8000), Halves));
}

}  // namespace
}  // namespace jinfer
