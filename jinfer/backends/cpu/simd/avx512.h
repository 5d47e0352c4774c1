// AVX-512 with VNNI.
#pragma once

#if !defined(__clang__)  // GCC 12 warns of its own intrinsics
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#define JINFER_LANES 16
#include "single_look_ups.h"

namespace jinfer {
namespace {

constexpr int kPassTokens = 4;
constexpr int kTilePanels = 2;
constexpr int kTileTokens = 6;
constexpr int kAccumulators = 24;
constexpr int kRegisterEntries = 1024;
constexpr bool kSignedCodes = false;
constexpr bool kFastShuffles = true;

INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

INLINE __m512i join(__m256i low, __m256i high) { return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1); }
INLINE U32 join(__m128i a, __m128i b, __m128i c, __m128i d) {
  return U32(join(_mm256_set_m128i(b, a), _mm256_set_m128i(d, c)));
}

INLINE void load_quads(const uint8_t* p, size_t step, U32 (&out)[1]) {
  out[0] = join(load<__m128i>(p), load<__m128i>(p + step), load<__m128i>(p + 2 * step), load<__m128i>(p + 3 * step));
}
INLINE void load_quads(const uint8_t* p, size_t step, U32 (&out)[2]) {
  const __m512i low = join(load<__m256i>(p), load<__m256i>(p + step));
  const __m512i high = join(load<__m256i>(p + 2 * step), load<__m256i>(p + 3 * step));
  out[0] = U32(_mm512_shuffle_i32x4(low, high, 0x88));
  out[1] = U32(_mm512_shuffle_i32x4(low, high, 0xdd));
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

// One permutation looks 32 indices up among 64 entries, which is the fastest way until it takes more than sixteen.
template <int kSize>
INLINE U32 look_up_halves(const uint16_t* table, const U32& indices) {
  if constexpr (kSize == 128) {
    const auto replace = [&](__m512i value, __mmask32 where, int first) LAMBDA {
      const __m512i low = load<__m512i>(table + first);
      const __m512i high = load<__m512i>(table + first + 32);
      return _mm512_mask2_permutex2var_epi16(low, value, where, high);
    };
    const __mmask32 upper = _mm512_test_epi16_mask(__m512i(indices), _mm512_set1_epi16(64));
    return U32(replace(replace(__m512i(indices), upper, 64), _knot_mask32(upper), 0));
  } else if constexpr (kSize <= kRegisterEntries) {
    const auto half = [&](int i) LAMBDA { return __m512i(look_up_halves<kSize / 2>(table + i * kSize / 2, indices)); };
    const __mmask32 upper = _mm512_test_epi16_mask(__m512i(indices), _mm512_set1_epi16(kSize / 2));
    return U32(_mm512_mask_blend_epi16(upper, half(0), half(1)));
  } else {
    const auto eight = [&](int i) LAMBDA { return __m128i(look_up_eight(table, indices, i)); };
    return join(eight(0), eight(1), eight(2), eight(3));
  }
}

INLINE F32 from_half(U32 bits) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(bits))); }
INLINE void from_halves(U32 bits, F32& low, F32& high) {
  static constexpr uint16_t kOrder[] = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                        1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  const __m512i sorted = _mm512_permutexvar_epi16(load<__m512i>(kOrder), __m512i(bits));
  low = _mm512_cvtph_ps(_mm512_castsi512_si256(sorted));
  high = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(sorted, 1));
}
INLINE F32 load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_halves(void* to, F32 value) { store(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }

constexpr int run_steps(int) { return 8; }
constexpr int32_t start_of(int low, int high) { return low + high; }

template <bool kSigned>
struct Dot {
  I32 sum;

  INLINE void add(U32 codes, I32 x) { sum = I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(x))); }
  INLINE I32 total() const { return sum; }
};

}  // namespace
}  // namespace jinfer
