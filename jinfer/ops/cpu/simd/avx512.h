// AVX-512 with VNNI.
#pragma once

#pragma GCC diagnostic ignored "-Wuninitialized"  // GCC 12 warns of its own intrinsics
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>

#define JINFER_LANES 16
#include "types.h"

namespace jinfer {
namespace {

constexpr int kTilePanels = 2, kTileTokens = 6, kAccumulators = 24;
constexpr bool kSignedCodes = false;

INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

INLINE U32 load_quads(const uint8_t* p, size_t step) {
  const __m256i low = _mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(p)), load<__m128i>(p + step), 1);
  const __m512i three = _mm512_inserti32x4(_mm512_castsi256_si512(low), load<__m128i>(p + 2 * step), 2);
  return U32(_mm512_inserti32x4(three, load<__m128i>(p + 3 * step), 3));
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

  INLINE void add(int, U32 codes, I32 x) {
    // Given the intrinsic, GCC 12 copies the accumulator before and after every step.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
  }
  INLINE I32 total(int) const { return sum; }
};

}  // namespace
}  // namespace jinfer
