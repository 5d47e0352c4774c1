// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define JINFER_LANES 8
#include "single_look_ups.h"

namespace jinfer {
namespace {

constexpr int kPassTokens = 4;
constexpr int kTilePanels = 2;
constexpr int kTileTokens = 4;
constexpr int kAccumulators = 12;

INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

template <int kCount>
INLINE void load_quads(const uint8_t* p, size_t step, U32 (&out)[kCount]) {
  UNROLL for (int q = 0; q < kCount; ++q) {
    out[q] = U32(_mm256_set_m128i(load<__m128i>(p + 16 * q + step), load<__m128i>(p + 16 * q)));
  }
}

INLINE U32 zip_low32(U32 a, U32 b) { return U32(_mm256_unpacklo_epi32(__m256i(a), __m256i(b))); }
INLINE U32 zip_high32(U32 a, U32 b) { return U32(_mm256_unpackhi_epi32(__m256i(a), __m256i(b))); }
INLINE U32 zip_low64(U32 a, U32 b) { return U32(_mm256_unpacklo_epi64(__m256i(a), __m256i(b))); }
INLINE U32 zip_high64(U32 a, U32 b) { return U32(_mm256_unpackhi_epi64(__m256i(a), __m256i(b))); }

INLINE U32 shuffle_bytes(U32 table, U32 indices) { return U32(_mm256_shuffle_epi8(__m256i(table), __m256i(indices))); }

constexpr int kRegisterEntries = 0;

template <int kSize>
INLINE U32 look_up_halves(const uint16_t* table, const U32& indices) {
  const auto eight = [&](int i) LAMBDA { return __m128i(look_up_eight(table, indices, i)); };
  return U32(_mm256_set_m128i(eight(1), eight(0)));
}

INLINE void from_halves(U32 bits, F32& low, F32& high) {
  const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  const __m256i paired = _mm256_shuffle_epi8(__m256i(bits), _mm256_set_m128i(order, order));
  const __m256i sorted = _mm256_permute4x64_epi64(paired, 0xd8);
  low = _mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
  high = _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
}
INLINE F32 from_half(U32 bits) {
  F32 low, high;
  from_halves(bits, low, high);
  return low;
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
