// F32, F16 and BF16, in blocks of one group.
#pragma once

#include "group.h"

namespace jinfer {
namespace {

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

}  // namespace
}  // namespace jinfer
