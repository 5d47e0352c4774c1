// Plain C++ on the compiler's vector types, for any processor.
#pragma once

#include "four_lanes.h"
#include "plain_floats.h"

namespace jinfer {
namespace {

constexpr int kTilePanels = 2, kTileTokens = 3, kAccumulators = 8;
constexpr bool kSignedCodes = true;

template <int kMaxCode>
struct Dot {
  using U16 = Vector<uint16_t, 2 * kLanes>::Type;
  I32 sum;

  static INLINE I16 even(I16 bytes) { return I16(U16(bytes) << 8) >> 8; }

  INLINE void add(int, U32 codes, I32 x) {
    // Activations stay within 127 of zero, so two products fit in 16 bits.
    const I32 pairs = I32(even(I16(codes)) * even(I16(x)) + (I16(codes) >> 8) * (I16(x) >> 8));
    sum += (I32(U32(pairs) << 16) >> 16) + (pairs >> 16);
  }
  INLINE I32 total(int) const { return sum; }
};

}  // namespace
}  // namespace jinfer
