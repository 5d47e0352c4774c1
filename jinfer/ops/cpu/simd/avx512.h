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

constexpr int kPassTokens = 4, kTilePanels = 2, kTileTokens = 6, kAccumulators = 24;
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

INLINE U32 shuffle_bytes(U32 table, U32 indices) { return U32(_mm512_shuffle_epi8(__m512i(table), __m512i(indices))); }

INLINE U32 reflect(U32 codes, uint8_t sum, U32 flags, uint32_t mask) {
  const __mmask64 set = _mm512_test_epi8_mask(__m512i(flags), _mm512_set1_epi32(mask));
  return U32(_mm512_mask_sub_epi8(__m512i(codes), set, _mm512_set1_epi8(sum), __m512i(codes)));
}

// One permutation looks 32 indices up among 64 entries, which beats a gather even where it takes many of them.
template <int kSize, int kCount>
INLINE void permute_halves(const uint16_t* table, const __m512i (&indices)[kCount], __m512i (&out)[kCount]) {
  if constexpr (kSize == 64) {
    const __m512i low = load<__m512i>(table), high = load<__m512i>(table + 32);
    UNROLL for (int i = 0; i < kCount; ++i) out[i] = _mm512_permutex2var_epi16(low, indices[i], high);
  } else {
    __m512i upper[kCount];
    permute_halves<kSize / 2>(table, indices, out);
    permute_halves<kSize / 2>(table + kSize / 2, indices, upper);
    UNROLL for (int i = 0; i < kCount; ++i) {
      out[i] = _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices[i], _mm512_set1_epi16(kSize / 2)), out[i], upper[i]);
    }
  }
}

template <int kSize>
INLINE void look_up_halves(const uint16_t* table, U32* vectors, int count) {
  ROLLED for (int v = 0; v < count; v += 2) {
    const __m512i indices[] = {__m512i(vectors[v]), __m512i(vectors[v + 1])};
    __m512i entries[2];
    permute_halves<kSize>(table, indices, entries);
    vectors[v] = U32(entries[0]), vectors[v + 1] = U32(entries[1]);
  }
}

INLINE F32 from_half(U32 bits) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(bits))); }
INLINE F32 load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_halves(void* to, F32 value) { store(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }

constexpr int code_limit(int) { return 0; }

template <int kMaxCode>
struct Dot {
  I32 sum;

  INLINE void add(int, U32 codes, I32 x) { sum = I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(x))); }
  INLINE I32 total(int) const { return sum; }
};

}  // namespace
}  // namespace jinfer
