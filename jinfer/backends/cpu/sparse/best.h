// Finding the groups with the best scores.
#pragma once

#include "../vectors.h"

namespace jinfer {
namespace {

inline int count_from(const int32_t* scores, int count, int32_t least) {
  I32 found = {};
  for (int i = 0; i < count; i += kLanes) found -= load<I32>(scores + i) >= least;
  return sum_lanes<int32_t>(found);
}

// Which of 32 scores reach the `least`.
INLINE uint32_t bits_from(const int32_t* scores, int32_t least) {
  U32 bits = {};
  for (int i = 0; i < 32; i += kLanes) bits |= U32(load<I32>(scores + i) >= least) & 1u << U32(lane_numbers() + i);
  return sum_lanes<uint32_t>(bits);
}

// Writes the indices of the `most` best of more scores than that, in order. Among equals the earlier wins.
// A score is the bits of a float that is not negative, so it sorts as an integer. There is room for a multiple of 32.
inline void choose_best(int32_t* scores, int count, int most, int32_t* chosen) {
  for (int i = count; i % 32; ++i) scores[i] = -1;
  int32_t bar = 0;
  int reaching = count;
  int above = 0;
  for (int32_t bit = 1 << 30; bit && reaching > most; bit >>= 1) {
    const int found = count_from(scores, count, bar | bit);
    if (found >= most) {
      bar |= bit;
      reaching = found;
    } else {
      above = found;
    }
  }
  int equals = reaching > most ? most - above : most;
  for (int first = 0; first < count; first += 32) {
    for (uint32_t bits = bits_from(scores + first, bar); bits; bits &= bits - 1) {
      const int place = first + __builtin_ctz(bits);
      if (scores[place] > bar || equals-- > 0) *chosen++ = place;
    }
  }
}

}  // namespace
}  // namespace jinfer
