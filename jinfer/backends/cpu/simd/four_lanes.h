// What the levels with 16-byte vectors share.
#pragma once

#define JINFER_LANES 4
#include "single_look_ups.h"

namespace jinfer {
namespace {

template <int kCount>
INLINE void load_quads(const uint8_t* p, size_t, U32 (&out)[kCount]) {
  UNROLL for (int q = 0; q < kCount; ++q) out[q] = load<U32>(p + 16 * q);
}

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, U32{__VA_ARGS__})
#endif

INLINE U32 zip_low32(U32 a, U32 b) { return SHUFFLE(a, b, 0, 4, 1, 5); }
INLINE U32 zip_high32(U32 a, U32 b) { return SHUFFLE(a, b, 2, 6, 3, 7); }
INLINE U32 zip_low64(U32 a, U32 b) { return SHUFFLE(a, b, 0, 1, 4, 5); }
INLINE U32 zip_high64(U32 a, U32 b) { return SHUFFLE(a, b, 2, 3, 6, 7); }

constexpr int kRegisterEntries = 0;

template <int kSize>
INLINE U32 look_up_halves(const uint16_t* table, const U32& indices) { return U32(look_up_eight(table, indices, 0)); }

}  // namespace
}  // namespace jinfer
