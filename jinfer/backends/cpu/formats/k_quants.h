// The K formats: blocks of 256 evenly spaced codes, whose groups have small integer scales of their own.
#pragma once

#include "group.h"

namespace jinfer {
namespace {

struct Q2_K : QuantizedFormat<10, 256, 84, 3, 0, 2, true> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    const Words factors = block.words(0);
    const U32 tail = block.words(68)[3];
    const F32 scale = from_half(tail);
    const F32 min = from_half(tail >> 16);
    UNROLL for (int half = 0; half < 2; ++half) {
      const Words codes = block.words<8>(16 + 32 * half);
      UNROLL for (int g = 0; g < 4; ++g) {
        Group group;
        UNROLL for (int part = 0; part < 2; ++part) {
          const I32 both = I32(factors[2 * half + g / 2] >> (g % 2 * 2 + part) * 8);
          group.factors[part] = scale * to_float(both & 15);
          group.factors[2 + part] = min * (1 / 16.0f) * to_float(both & 0xf0);
        }
        UNROLL for (int i = 0; i < 8; ++i) group.codes[i] = bits(codes[i], 2 * g, 2);
        emit(4 * half + g, group);
      }
    }
  }
};

struct Q3_K : QuantizedFormat<11, 256, 110, 7, 4, 2> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    const Words tail = block.words(94);
    const Words high = block.words<8>(0);
    const F32 scale = from_half(tail[3] >> 16);
    UNROLL for (int half = 0; half < 2; ++half) {
      const Words low = block.words<8>(32 + 32 * half);
      UNROLL for (int g = 0; g < 4; ++g) {
        const U32 scales = bits(straddle(tail[g / 2], tail[g / 2 + 1]), 4 * half, 4) |
                           bits(straddle(tail[2], tail[3]), 4 * half + g / 2 * 2, 2, 4);
        Group group;
        UNROLL for (int part = 0; part < 2; ++part) {
          group.factors[part] = fma(scale, byte(scales, g % 2 * 2 + part), scale * -32);
        }
        UNROLL for (int i = 0; i < 8; ++i) group.codes[i] = bits(low[i], 2 * g, 2) | bits(high[i], 4 * half + g, 1, 2);
        emit(4 * half + g, group);
      }
    }
  }
};

// Q4_K, and Q5_K, which has a plane of fifth bits before the nibbles.
template <int kId, bool kFifthBits>
struct NibblesK : QuantizedFormat<kId, 256, kFifthBits ? 176 : 144, kFifthBits ? 31 : 15, 0, 1, true> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    const Words head = block.words(0);
    const F32 scale = from_half(head[0]);
    const F32 min = from_half(head[0] >> 16);
    const U32 scales[] = {bits(head[1], 0, 6), bits(head[3], 0, 4) | bits(head[1], 6, 2, 4)};
    const U32 mins[] = {bits(head[2], 0, 6), bits(head[3], 4, 4) | bits(head[2], 6, 2, 4)};
    const Words fifth = kFifthBits ? block.words<8>(16) : Words<8>{};
    UNROLL for (int pair = 0; pair < 4; ++pair) {
      const Words nibbles = block.words<8>((kFifthBits ? 48 : 16) + 32 * pair);
      UNROLL for (int g = 2 * pair; g < 2 * pair + 2; ++g) {
        typename NibblesK::Group group;
        group.factors[0] = scale * byte(scales[g / 4], g % 4);
        group.factors[1] = min * byte(mins[g / 4], g % 4);
        UNROLL for (int i = 0; i < 8; ++i) group.codes[i] = bits(nibbles[i], g % 2 * 4, 4) | bits(fifth[i], g, 1, 4);
        emit(g, group);
      }
    }
  }
};

struct Q6_K : QuantizedFormat<14, 256, 210, 63, 32, 2> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    const Words scales = block.words(192);
    const F32 scale = from_half(block.words(194)[3] >> 16);
    UNROLL for (int half = 0; half < 2; ++half) {
      const Words high = block.words<8>(128 + 32 * half);
      const Words<8> low[] = {block.words<8>(64 * half), block.words<8>(64 * half + 32)};
      UNROLL for (int g = 0; g < 4; ++g) {
        Group group;
        UNROLL for (int part = 0; part < 2; ++part) {
          group.factors[part] = scale * signed_byte(scales[2 * half + g / 2], g % 2 * 2 + part);
        }
        UNROLL for (int i = 0; i < 8; ++i) {
          group.codes[i] = bits(low[g % 2][i], g / 2 * 4, 4) | bits(high[i], 2 * g, 2, 4);
        }
        emit(4 * half + g, group);
      }
    }
  }
};

}  // namespace
}  // namespace jinfer
