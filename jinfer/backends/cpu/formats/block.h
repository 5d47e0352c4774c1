// Reads the bytes and bit fields of a panel's blocks.
#pragma once

#include "../matmul/product.h"

namespace jinfer {
namespace {

template <int kCount>
struct Words {
  U32 word[kCount];
  INLINE U32 operator[](int i) const { return word[i]; }
};

// The same block of kLanes rows, as the file stores them.
struct Block {
  const uint8_t* data;
  size_t row_bytes;

  // The 16 or 32 bytes at `offset` of each row, as 32-bit words.
  template <int kCount = 4>
  INLINE Words<kCount> words(int offset) const {
    U32 rows[4][kCount / 4];
    UNROLL for (int i = 0; i < 4; ++i) load_quads(data + offset + i * row_bytes, 4 * row_bytes, rows[i]);
    Words<kCount> out;
    UNROLL for (int q = 0; q < kCount / 4; ++q) {
      const U32 a = zip_low32(rows[0][q], rows[1][q]);
      const U32 b = zip_low32(rows[2][q], rows[3][q]);
      const U32 c = zip_high32(rows[0][q], rows[1][q]);
      const U32 d = zip_high32(rows[2][q], rows[3][q]);
      out.word[4 * q] = zip_low64(a, b);
      out.word[4 * q + 1] = zip_high64(a, b);
      out.word[4 * q + 2] = zip_low64(c, d);
      out.word[4 * q + 3] = zip_high64(c, d);
    }
    return out;
  }
};

// `count` bits from bit `from` of each byte, moved to bit `to`.
INLINE U32 bits(U32 word, int from, int count, int to = 0) {
  return (from > to ? word >> (from - to) : word << (to - from)) & (((1u << count) - 1) << to) * 0x01010101u;
}
INLINE F32 byte(U32 word, int index) { return to_float(I32(word >> 8 * index & 0xff)); }
INLINE F32 signed_byte(U32 word, int index) { return to_float(I32(word << (24 - 8 * index)) >> 24); }

// The word that starts two bytes into `first`.
INLINE U32 straddle(U32 first, U32 second) { return first >> 16 | second << 16; }

// A word of each lane's bytes a, b, c and d.
INLINE U32 pick(U32 word, int a, int b, int c, int d) {
  if constexpr (!kFastShuffles) {
    const auto moved = [&](int from, int to) LAMBDA { return (word >> 8 * from & 0xff) << 8 * to; };
    return moved(a, 0) | moved(b, 1) | moved(c, 2) | moved(d, 3);
  }
  U32 starts = {};
  UNROLL for (int i = 0; i < kLanes; ++i) starts[i] = i % 4 * 0x04040404u;
  return shuffle_bytes(word, starts + uint32_t(a | b << 8 | c << 16 | d << 24));
}

// A table for `shuffle_bytes`: sixteen bytes, repeated to fill a vector.
struct ByteTable {
  alignas(U32) uint8_t bytes[sizeof(U32)] = {};

  template <class Entry>
  constexpr explicit ByteTable(Entry entry) {
    for (size_t i = 0; i < sizeof bytes; ++i) bytes[i] = entry(i % 16);
  }
  INLINE U32 operator[](U32 nibbles) const { return shuffle_bytes(load<U32>(bytes), nibbles); }
};

}  // namespace
}  // namespace jinfer
