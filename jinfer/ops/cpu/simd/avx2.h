// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define JINFER_LANES 8
#include "types.h"

namespace jinfer {
namespace {

constexpr int kPassTokens = 4, kTilePanels = 2, kTileTokens = 4, kAccumulators = 12;

INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

INLINE U32 load_quads(const uint8_t* p, size_t step) {
  return U32(_mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(p)), load<__m128i>(p + step), 1));
}

INLINE U32 zip_low32(U32 a, U32 b) { return U32(_mm256_unpacklo_epi32(__m256i(a), __m256i(b))); }
INLINE U32 zip_high32(U32 a, U32 b) { return U32(_mm256_unpackhi_epi32(__m256i(a), __m256i(b))); }
INLINE U32 zip_low64(U32 a, U32 b) { return U32(_mm256_unpacklo_epi64(__m256i(a), __m256i(b))); }
INLINE U32 zip_high64(U32 a, U32 b) { return U32(_mm256_unpackhi_epi64(__m256i(a), __m256i(b))); }

INLINE U32 shuffle_bytes(U32 table, U32 indices) { return U32(_mm256_shuffle_epi8(__m256i(table), __m256i(indices))); }

// Gather instructions are slow on many processors. A broadcast from memory is only a load, and blends run on any port.
template <int kSize>
INLINE void look_up_halves(const uint16_t* table, U32* vectors, int count) {
  ROLLED for (int v = 0; v < count; ++v) {
    __m256i low[kLanes], high[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) {
      const uint32_t pair = reinterpret_cast<const volatile uint32_t*>(vectors + v)[i];
      low[i] = _mm256_set1_epi32(load<int32_t>(table + (pair & 0xffff)));
      high[i] = _mm256_set1_epi32(load<int32_t>(table + (pair >> 16)));
    }
    const auto diagonal = [](const __m256i* x) LAMBDA {
      const auto two = [&](int i) LAMBDA { return _mm256_blend_epi32(x[i], x[i + 1], 0xaa); };
      return _mm256_blend_epi32(_mm256_blend_epi32(two(0), two(2), 0xcc), _mm256_blend_epi32(two(4), two(6), 0xcc), 0xf0);
    };
    vectors[v] = U32(_mm256_blend_epi16(diagonal(low), _mm256_slli_epi32(diagonal(high), 16), 0xaa));
  }
}

INLINE F32 from_half(U32 bits) {
  const __m256i low = __m256i(bits & 0xffff);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
INLINE F32 load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_halves(void* to, F32 value) { store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }

INLINE I16 multiply_pairs(U32 codes, I32 x) { return I16(_mm256_maddubs_epi16(__m256i(codes), __m256i(x))); }
INLINE I32 widen(I16 pairs) { return I32(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1))); }
INLINE U32 magnitudes(U32 codes) { return U32(_mm256_abs_epi8(__m256i(codes))); }
INLINE I32 with_signs(I32 x, U32 codes) { return I32(_mm256_sign_epi8(__m256i(x), __m256i(codes))); }

}  // namespace
}  // namespace jinfer

#include "pair_dot.h"
