// Arithmetic on vectors and on rows of floats, for any level. Every reduction has one fixed order.
#pragma once

#include JINFER_SIMD
#include "kernels.h"

namespace jinfer {
namespace {

template <class T>
INLINE constexpr T min(T a, T b) { return a < b ? a : b; }
template <class T>
INLINE constexpr T max(T a, T b) { return a > b ? a : b; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr size_t whole_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }

INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 1); }

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<n>{}) for an n from 1 to kMax.
template <int kMax, class Body>
INLINE void with_constant(int n, const Body& body) {
  if (n == kMax) return body(Constant<kMax>{});
  if constexpr (kMax > 1) with_constant<kMax - 1>(n, body);
}

// The first `count` lanes, or all of them if `count` is more. The others read as zero.
template <class V, class T>
INLINE V load_some(const T* from, int count) {
  if (count >= kLanes) return load<V>(from);
  V value = {};
  memcpy(&value, from, count * sizeof(T));
  return value;
}

template <class V, class T>
INLINE void store_some(T* to, V value, int count) {
  if (count >= kLanes) return store(to, value);
  memcpy(to, &value, count * sizeof(T));
}

INLINE I32 lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I32>(kNumbers);
}

// Combines the lanes by halving.
template <class T, int kCount = kLanes, class V, class Combine>
INLINE T fold(V value, const Combine& combine) {
  if constexpr (kCount == 4) {
    return combine(combine(value[0], value[2]), combine(value[1], value[3]));
  } else {
    typename Vector<T, kCount / 2>::Type halves[2];
    memcpy(halves, &value, sizeof value);
    return fold<T, kCount / 2>(combine(halves[0], halves[1]), combine);
  }
}

template <class T, class V>
INLINE T sum_lanes(V value) { return fold<T>(value, [](auto a, auto b) LAMBDA { return a + b; }); }
template <class T, class V>
INLINE T max_lanes(V value) { return fold<T>(value, [](auto a, auto b) LAMBDA { return max(a, b); }); }

// To the nearest integer, for magnitudes under 2^22.
INLINE I32 round_to_int(F32 value) { return I32(value + 0x1.8p23f) - 0x4b400000; }

// Within 2 ulp, and exactly zero from -88 down.
INLINE F32 exp(F32 x) {
  x = min(splat(88.0f), max(splat(-88.0f), x));  // in this order a NaN stays one
  const I32 power = round_to_int(x * 1.44269504f);
  const F32 rest = fma(to_float(power), splat(2.12194440e-4f), fma(to_float(power), splat(-0.693359375f), x));
  static constexpr float kTaylor[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f, 1.0f};
  F32 series = splat(1 / 5040.0f);
  UNROLL for (float term : kTaylor) series = fma(series, rest, splat(term));
  return series * F32(U32(power + 127) << 23);
}

INLINE F32 silu(F32 x) { return x / (1.0f + exp(-x)); }

// Writes x, normalised if there is a weight, to `out`.
inline void normalise(const float* x, int size, Norm norm, float* out) {
  if (!norm.weight) return void(memcpy(out, x, size * sizeof(float)));
  F32 squares = {};
  for (int i = 0; i < size; i += kLanes) {
    const F32 value = load_some<F32>(x + i, size - i);
    squares = fma(value, value, squares);
  }
  const float factor = 1 / __builtin_sqrtf(sum_lanes<float>(squares) / size + norm.epsilon);
  for (int i = 0; i < size; ++i) out[i] = x[i] * factor * norm.weight[i];
}

}  // namespace
}  // namespace jinfer
