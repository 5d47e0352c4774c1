// What the levels with 16-byte vectors share.
#pragma once

#define JINFER_LANES 4
#include "types.h"

namespace jinfer {
namespace {

INLINE U32 load_quads(const uint8_t* p, size_t) { return load<U32>(p); }

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, U32{__VA_ARGS__})
#endif

INLINE U32 zip_low32(U32 a, U32 b) { return SHUFFLE(a, b, 0, 4, 1, 5); }
INLINE U32 zip_high32(U32 a, U32 b) { return SHUFFLE(a, b, 2, 6, 3, 7); }
INLINE U32 zip_low64(U32 a, U32 b) { return SHUFFLE(a, b, 0, 1, 4, 5); }
INLINE U32 zip_high64(U32 a, U32 b) { return SHUFFLE(a, b, 2, 3, 6, 7); }

template <int kSize>
INLINE void look_up_halves(const uint16_t* table, U32* vectors, int count) {
  ROLLED for (int v = 0; v < count; ++v) {
    const uint16_t* indices = reinterpret_cast<const uint16_t*>(vectors + v);
    U16 entries = {};
    UNROLL for (int i = 0; i < 2 * kLanes; ++i) entries[i] = table[indices[i]];
    vectors[v] = U32(entries);
  }
}

}  // namespace
}  // namespace jinfer
