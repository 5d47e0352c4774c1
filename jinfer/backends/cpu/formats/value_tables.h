// The formats whose nibbles pick one of sixteen unevenly spaced values.
#pragma once

#include "gguf_tables.h"
#include "group.h"

namespace jinfer {
namespace {

template <class Table, int kZero>
INLINE void look_up_nibbles(Words<4> nibbles, U32 (&codes)[8]) {
  static constexpr ByteTable kCodes([](int i) { return Table::kValues[i] + kZero; });
  UNROLL for (int i = 0; i < 8; ++i) codes[i] = kCodes[bits(nibbles[i % 4], i / 4 * 4, 4)];
}

struct MXFP4 : QuantizedFormat<39, 32, 17, 24, 12> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    Group group;
    const I32 exponent = I32(block.words(0)[0] & 0xff);
    group.factors[0] = F32(max(exponent - 1, I32{}) << 23);  // the two lowest scales are denormal, and so zero
    look_up_nibbles<tables::MXFP4, kZero>(block.words(1), group.codes);
    emit(0, group);
  }
};

struct IQ4_NL : QuantizedFormat<20, 32, 18, 0, 0> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    Group group;
    group.factors[0] = from_half(block.words(0)[0]);
    look_up_nibbles<tables::IQ4_NL, kZero>(block.words(2), group.codes);
    emit(0, group);
  }
};

struct IQ4_XS : QuantizedFormat<23, 256, 136, 0, 0> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    const Words head = block.words(0);
    const F32 scale = from_half(head[0]);
    U32 low = head[1];
    U32 high = head[0] >> 12;
    ROLLED for (int g = 0; g < 8; ++g, low >>= 4, high >>= 2) {
      Group group;
      group.factors[0] = scale * to_float(I32((low & 0x0f) | (high & 0x30)) - 32);
      look_up_nibbles<tables::IQ4_NL, kZero>(block.words(8 + 16 * g), group.codes);
      emit(g, group);
    }
  }
};

}  // namespace
}  // namespace jinfer
