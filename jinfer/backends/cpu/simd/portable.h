// Plain C++ on the compiler's vector types, for any processor.
#pragma once

#include "four_lanes.h"
#include "plain_floats.h"

namespace jinfer {
namespace {

constexpr int kPassTokens = 1;
constexpr int kTilePanels = 2;
constexpr int kTileTokens = 3;
constexpr int kAccumulators = 8;
constexpr bool kSignedCodes = true;
constexpr bool kFastShuffles = false;

// Without an instruction for it, this is too long to repeat wherever it is used.
__attribute__((noinline, const, unused)) U32 shuffle_bytes(U32 table, U32 indices) {
  const volatile U32 stored[] = {table, indices};  // in memory, where single bytes are cheap to reach
  const auto* bytes = reinterpret_cast<const volatile uint8_t*>(stored);
  const auto word = [&](int w) LAMBDA {
    uint32_t value = 0;
    UNROLL for (int i = 0; i < 4; ++i) value |= uint32_t(bytes[bytes[16 + 4 * w + i]]) << 8 * i;
    return value;
  };
  return U32{word(0), word(1), word(2), word(3)};
}

INLINE U32 reflect(U32 codes, uint8_t sum, U32 flags, uint32_t mask) {
  return U32(U8(flags & mask) == 0 ? U8(codes) : sum - U8(codes));
}

constexpr int run_steps(int) { return 8; }
constexpr int32_t start_of(int low, int high) { return low + high; }

template <bool kSigned>
struct Dot {
  I32 sum;

  static INLINE I16 even(I16 bytes) { return I16(U16(bytes) << 8) >> 8; }

  INLINE void add(U32 codes, I32 x) {
    // Activations stay within 127 of zero, so two products fit in 16 bits.
    const I32 pairs = I32(even(I16(codes)) * even(I16(x)) + (I16(codes) >> 8) * (I16(x) >> 8));
    sum += (I32(U32(pairs) << 16) >> 16) + (pairs >> 16);
  }
  INLINE I32 total() const { return sum; }
};

}  // namespace
}  // namespace jinfer
