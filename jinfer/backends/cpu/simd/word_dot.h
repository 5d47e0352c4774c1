// add_word_pairs(sum, a, b) adds to each lane the two products of its 16-bit integers. kFastWords is whether that beats
// two multiplications of floats.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "types.h"

namespace jinfer {
namespace {

#if defined(__SSE2__)
constexpr bool kFastWords = true;
#else
constexpr bool kFastWords = false;
#endif

INLINE I32 add_word_pairs(I32 sum, I32 a, I32 b) {
#if JINFER_LANES == 16
  return I32(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#elif JINFER_LANES == 8
  return sum + I32(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return sum + I32(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return sum + (I32(U32(a) << 16) >> 16) * (I32(U32(b) << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

}  // namespace
}  // namespace jinfer
