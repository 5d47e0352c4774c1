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

// Writes the places of the `most` best of more scores than that, in order. Among equals the earlier wins.
// A score is the bits of a float that is not negative, so it sorts as an integer. There is room for whole vectors.
inline void choose_best(int32_t* scores, int count, int most, int32_t* chosen) {
  for (int i = count; i % kLanes; ++i) scores[i] = -1;
  int32_t bar = 0;
  int reaching = count, above = 0;
  for (int32_t bit = 1 << 30; bit && reaching > most; bit >>= 1) {
    const int found = count_from(scores, count, bar | bit);
    if (found >= most) bar |= bit, reaching = found;
    else above = found;
  }
  int equals = reaching > most ? most - above : most;
  for (int i = 0, taken = 0; taken < most; ++i) {
    chosen[taken] = i;
    taken += scores[i] == bar ? equals-- > 0 : scores[i] > bar;
  }
}

}  // namespace
}  // namespace jinfer
