// The tensor formats, each described once for all levels and kernels.
//
// A kernel works on a panel: kLanes rows of a matrix, one to a lane. No sum ever crosses lanes, so a row's result
// is the same whatever is computed beside it. A format's `unpack` reads one block of each row of the panel and emits
// it as groups of 32 columns.
#pragma once

#include "product.h"

namespace jinfer {
namespace {

struct Words {
  U32 word[4];
  INLINE U32 operator[](int i) const { return word[i]; }
};

// The same block of kLanes rows, as the file stores them.
struct Block {
  const uint8_t* data;
  size_t row_bytes;

  // The 16 bytes at `offset` of each row, as four 32-bit words.
  INLINE Words words(int offset) const {
    U32 rows[4];
    UNROLL for (int i = 0; i < 4; ++i) rows[i] = load_quads(data + offset + i * row_bytes, 4 * row_bytes);
    const U32 a = zip_low32(rows[0], rows[1]), b = zip_low32(rows[2], rows[3]);
    const U32 c = zip_high32(rows[0], rows[1]), d = zip_high32(rows[2], rows[3]);
    return {{zip_low64(a, b), zip_high64(a, b), zip_low64(c, d), zip_high64(c, d)}};
  }
};

// `count` bits from bit `from` of each byte, moved to bit `to`.
INLINE U32 bits(U32 word, int from, int count, int to = 0) {
  return (from > to ? word >> (from - to) : word << (to - from)) & (((1u << count) - 1) << to) * 0x01010101u;
}
INLINE F32 byte(U32 word, int index) { return to_float(I32(word >> 8 * index & 0xff)); }
INLINE F32 signed_byte(U32 word, int index) { return to_float(I32(word << (24 - 8 * index)) >> 24); }

template <int kId_, int kBytes_>
struct FloatFormat {
  static constexpr int kId = kId_, kValues = kGroup, kBytes = kBytes_;
  static constexpr bool kQuantized = false;
  struct Group {
    F32 values[kGroup];
  };
};

// A weight is scale * (code - kZero) - min. Codes are bytes up to kMaxCode, or signed bytes if that is 0. A group has
// kParts scales, and as many mins or none.
template <int kId_, int kValues_, int kBytes_, int kMaxCode_, int kZero_, int kParts_ = 1, bool kMins_ = false>
struct QuantizedFormat {
  static constexpr int kId = kId_, kValues = kValues_, kBytes = kBytes_, kMaxCode = kMaxCode_, kParts = kParts_;
  static constexpr bool kQuantized = true, kMins = kMins_, kShifted = kMaxCode == 0 && !kSignedCodes;
  static constexpr int kZero = kShifted ? 128 : kZero_;
  struct Group {
    U32 codes[kGroup / 4];
    F32 factors[kParts * (1 + kMins)];  // the scales, then the mins
  };
  static INLINE U32 signed_codes(U32 word) { return kShifted ? word ^ 0x80808080u : word; }
};

struct Float32 : FloatFormat<0, 128> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    Group group;
    UNROLL for (int i = 0; i < kGroup; i += 4) {
      const Words words = block.words(4 * i);
      UNROLL for (int j = 0; j < 4; ++j) group.values[i + j] = F32(words[j]);
    }
    emit(0, group);
  }
};

template <int kId, bool kBrain>
struct Float16 : FloatFormat<kId, 64> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    typename Float16::Group group;
    UNROLL for (int i = 0; i < kGroup; i += 8) {
      const Words words = block.words(2 * i);
      UNROLL for (int j = 0; j < 4; ++j) {
        group.values[i + 2 * j] = kBrain ? F32(words[j] << 16) : from_half(words[j]);
        group.values[i + 2 * j + 1] = kBrain ? F32(words[j] & 0xffff0000u) : from_half(words[j] >> 16);
      }
    }
    emit(0, group);
  }
};

struct Q8_0 : QuantizedFormat<8, 32, 34, 0, 0> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    Group group;
    group.factors[0] = from_half(block.words(0)[0]);
    const Words codes[] = {block.words(2), block.words(18)};
    UNROLL for (int i = 0; i < 8; ++i) group.codes[i] = signed_codes(codes[i / 4][i % 4]);
    emit(0, group);
  }
};

struct Q4_0 : QuantizedFormat<2, 32, 18, 15, 8> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    Group group;
    group.factors[0] = from_half(block.words(0)[0]);
    const Words nibbles = block.words(2);
    UNROLL for (int i = 0; i < 8; ++i) group.codes[i] = bits(nibbles[i % 4], i / 4 * 4, 4);
    emit(0, group);
  }
};

struct Q5_0 : QuantizedFormat<6, 32, 22, 31, 16> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    Group group;
    const Words head = block.words(0), nibbles = block.words(6);
    const U32 fifth_bits = head[0] >> 16 | head[1] << 16;
    group.factors[0] = from_half(head[0]);
    UNROLL for (int i = 0; i < 8; ++i) {
      const U32 spread = (fifth_bits >> 4 * i & 15) * 0x02040810u & 0x10101010u;  // four bits, one to a byte
      group.codes[i] = bits(nibbles[i % 4], i / 4 * 4, 4) | spread;
    }
    emit(0, group);
  }
};

// Q4_K, and Q5_K, which has a plane of fifth bits before the nibbles.
template <int kId, bool kFifthBits>
struct NibblesK : QuantizedFormat<kId, 256, kFifthBits ? 176 : 144, kFifthBits ? 31 : 15, 0, 1, true> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    const Words head = block.words(0);
    const F32 scale = from_half(head[0]), min = from_half(head[0] >> 16);
    const U32 scales[] = {bits(head[1], 0, 6), bits(head[3], 0, 4) | bits(head[1], 6, 2, 4)};
    const U32 mins[] = {bits(head[2], 0, 6), bits(head[3], 4, 4) | bits(head[2], 6, 2, 4)};
    Words fifth[2] = {};
    if (kFifthBits) fifth[0] = block.words(16), fifth[1] = block.words(32);
    UNROLL for (int pair = 0; pair < 4; ++pair) {
      const int offset = (kFifthBits ? 48 : 16) + 32 * pair;
      const Words nibbles[] = {block.words(offset), block.words(offset + 16)};
      UNROLL for (int g = 2 * pair; g < 2 * pair + 2; ++g) {
        typename NibblesK::Group group;
        group.factors[0] = scale * byte(scales[g / 4], g % 4);
        group.factors[1] = min * byte(mins[g / 4], g % 4);
        UNROLL for (int i = 0; i < 8; ++i) {
          group.codes[i] = bits(nibbles[i / 4][i % 4], g % 2 * 4, 4) | bits(fifth[i / 4][i % 4], g, 1, 4);
        }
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
      const Words high[] = {block.words(128 + 32 * half), block.words(144 + 32 * half)};
      Words low[4];
      UNROLL for (int i = 0; i < 4; ++i) low[i] = block.words(64 * half + 16 * i);
      UNROLL for (int g = 0; g < 4; ++g) {
        Group group;
        UNROLL for (int part = 0; part < 2; ++part) {
          group.factors[part] = scale * signed_byte(scales[2 * half + g / 2], g % 2 * 2 + part);
        }
        UNROLL for (int i = 0; i < 8; ++i) {
          group.codes[i] = bits(low[g % 2 * 2 + i / 4][i % 4], g / 2 * 4, 4) | bits(high[i / 4][i % 4], 2 * g, 2, 4);
        }
        emit(4 * half + g, group);
      }
    }
  }
};

template <class... Formats, class Body>
INLINE bool with_one_of(int id, const Body& body) {
  return ((id == Formats::kId && (body(Formats{}), true)) || ...);
}

// Calls `body` with the format whose GGUF type id is `id`, and tells whether there is one.
template <class Body>
INLINE bool with_format(int id, const Body& body) {
  return with_one_of<Float32, Float16<1, false>, Float16<30, true>, Q8_0, Q4_0, Q5_0, NibblesK<12, false>,
                     NibblesK<13, true>, Q6_K>(id, body);
}

template <class Format>
constexpr size_t row_bytes(int columns) { return size_t(columns) * Format::kBytes / Format::kValues; }

}  // namespace
}  // namespace jinfer
