// F32, F16 and BF16, in blocks of one group.
#pragma once

#include "group.h"

namespace jinfer {
namespace {

struct Float32 : FloatFormat<0, 128> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    Group group;
    UNROLL for (int i = 0; i < kGroup; i += 8) {
      const Words words = block.words<8>(4 * i);
      UNROLL for (int j = 0; j < 8; ++j) group.values[i + j] = F32(words[j]);
    }
    emit(0, group);
  }
};

template <int kId, bool kBrain>
struct Float16 : FloatFormat<kId, 64> {
  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    typename Float16::Group group;
    UNROLL for (int i = 0; i < kGroup; i += 16) {
      const Words words = block.words<8>(2 * i);
      UNROLL for (int j = 0; j < 8; ++j) {
        F32& low = group.values[i + 2 * j];
        F32& high = group.values[i + 2 * j + 1];
        if (kBrain) {
          low = F32(words[j] << 16);
          high = F32(words[j] & 0xffff0000u);
        } else {
          from_halves(words[j], low, high);
        }
      }
    }
    emit(0, group);
  }
};

}  // namespace
}  // namespace jinfer
