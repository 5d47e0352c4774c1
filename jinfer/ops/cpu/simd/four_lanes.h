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

}  // namespace
}  // namespace jinfer
