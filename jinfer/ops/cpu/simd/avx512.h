// AVX-512 with VNNI.
#pragma once

#if !defined(__clang__)  // GCC 12 warns of its own intrinsics
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#define JINFER_LANES 16
#include "types.h"

namespace jinfer {
namespace {

constexpr int kTilePanels = 2, kTileTokens = 6, kAccumulators = 24;
constexpr bool kSignedCodes = false;

INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

INLINE U32 load_quads(const uint8_t* p, size_t step) {
  const __m256i low = _mm256_set_m128i(load<__m128i>(p + step), load<__m128i>(p));
  const __m256i high = _mm256_set_m128i(load<__m128i>(p + 3 * step), load<__m128i>(p + 2 * step));
  return U32(_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1));
}

INLINE U32 zip_low32(U32 a, U32 b) { return U32(_mm512_unpacklo_epi32(__m512i(a), __m512i(b))); }
INLINE U32 zip_high32(U32 a, U32 b) { return U32(_mm512_unpackhi_epi32(__m512i(a), __m512i(b))); }
INLINE U32 zip_low64(U32 a, U32 b) { return U32(_mm512_unpacklo_epi64(__m512i(a), __m512i(b))); }
INLINE U32 zip_high64(U32 a, U32 b) { return U32(_mm512_unpackhi_epi64(__m512i(a), __m512i(b))); }

INLINE F32 from_half(U32 bits) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(bits))); }
INLINE F32 load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_halves(void* to, F32 value) { store(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }

template <int kMaxCode>
struct Dot {
  I32 sum;

  INLINE void add(int, U32 codes, I32 x) { sum = I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(x))); }
  INLINE I32 total(int) const { return sum; }
};

}  // namespace
}  // namespace jinfer
