// The formats with one scale for a whole block of evenly spaced codes.
#pragma once

#include "group.h"

namespace jinfer {
namespace {

struct Q8_0 : QuantizedFormat<8, 32, 34, 0, 0> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    Group group;
    group.factors[0] = from_half(block.words(0)[0]);
    const Words codes = block.words<8>(2);
    UNROLL for (int i = 0; i < 8; ++i) group.codes[i] = codes[i] ^ (kShifted ? 0x80808080u : 0);
    emit(0, group);
  }
};

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, an offset or else a fixed zero, the fifth bits if there are any, and nibbles.
template <int kId, int kBits, bool kOffset>
struct Nibbles : QuantizedFormat<kId, 32, 2 + 2 * kOffset + 4 * kBits, (1 << kBits) - 1,
                                 kOffset ? 0 : 1 << (kBits - 1), 1, kOffset> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    typename Nibbles::Group group;
    const Words head = block.words(0);
    const Words nibbles = block.words(Nibbles::kBytes - 16);
    const U32 fifth_bits = kOffset ? head[1] : straddle(head[0], head[1]);
    group.factors[0] = from_half(head[0]);
    if constexpr (kOffset) group.factors[1] = -from_half(head[0] >> 16);
    UNROLL for (int i = 0; i < 8; ++i) {
      const U8 low = U8(bits(nibbles[i % 4], i / 4 * 4, 4));
      const U8 fifth = U8(pick(fifth_bits, i / 2, i / 2, i / 2, i / 2) & 0x08040201u << i % 2 * 4);
      group.codes[i] = U32(kBits == 4 ? low : fifth == 0 ? low : low + 16);
    }
    emit(0, group);
  }
};

// Q2_0, whose weights are -1 to 2 times the scale, and Q1_0, whose weights are -1 or 1 times it.
template <int kId, int kBits>
struct Narrow : QuantizedFormat<kId, 128 / kBits, 18, 3, 1, 1, false, 8 / kBits> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    constexpr int kPlanes = Narrow::kPlanes;
    typename Narrow::Group group;
    group.factors[0] = from_half(block.words(0)[0]);
    const Words fields = block.words(2);
    UNROLL for (int g = 0; g < 4 / kBits; ++g) {
      UNROLL for (int i = 0; i < 8; ++i) {
        group.codes[i] = bits(fields[g * kBits + i / kPlanes], i % kPlanes * kBits, kBits, 2 - kBits);
      }
      emit(g, group);
    }
  }
};

}  // namespace
}  // namespace jinfer
