// AVX alone, whose integer vectors have 16 bytes.
#pragma once

#include <immintrin.h>

#include "four_lanes.h"
#include "plain_floats.h"

namespace jinfer {
namespace {

constexpr int kPassTokens = 2;
constexpr int kTilePanels = 2;
constexpr int kTileTokens = 4;
constexpr int kAccumulators = 12;

INLINE U32 shuffle_bytes(U32 table, U32 indices) { return U32(_mm_shuffle_epi8(__m128i(table), __m128i(indices))); }

INLINE I16 multiply_pairs(U32 codes, I32 x) { return I16(_mm_maddubs_epi16(__m128i(codes), __m128i(x))); }
INLINE I32 widen(I16 pairs) { return I32(_mm_madd_epi16(__m128i(pairs), _mm_set1_epi16(1))); }
INLINE U32 magnitudes(U32 codes) { return U32(_mm_abs_epi8(__m128i(codes))); }
INLINE I32 with_signs(I32 x, U32 codes) { return I32(_mm_sign_epi8(__m128i(x), __m128i(codes))); }

}  // namespace
}  // namespace jinfer

#include "pair_dot.h"
