// The floating-point formats and roundings that C++ lacks. Nothing here branches, so that loops over lanes vectorise.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "base.h"

namespace sim::ptx {

inline u32 bits_of(float value) { return std::bit_cast<u32>(value); }
inline float float_of(u32 bits) { return std::bit_cast<float>(bits); }

inline float flush_subnormal(float value) {
  u32 bits = bits_of(value);
  return float_of(bits & 0x7F800000 ? bits : bits & 0x80000000);
}

// Each 16-bit format can `widen` the low half of a word, and `narrow` a float to the nearest, with ties to even.
struct Float16 {
  static constexpr const char* kName = "f16";

  static float widen(u32 bits) {
    u32 magnitude = bits & 0x7FFF;
    u32 normal = (magnitude << 13) + ((127 - 15) << 23);
    u32 subnormal = bits_of(float(s32(magnitude)) * 0x1p-24f);
    u32 not_finite = (magnitude << 13) | 0x7F800000;
    u32 result = magnitude < 0x0400 ? subnormal : normal;
    result = magnitude >= 0x7C00 ? not_finite : result;
    return float_of(result | (bits & 0x8000) << 16);
  }

  static u32 narrow(float value) {
    u32 magnitude = bits_of(value) & 0x7FFFFFFF;
    u32 normal = (magnitude - ((127 - 15) << 23) + 0x0FFF + (magnitude >> 13 & 1)) >> 13;
    // The last place of 0.5 is 2^-24, so this sum rounds to a multiple of the smallest subnormal number.
    u32 subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    u32 result = magnitude < bits_of(0x1p-14f) ? subnormal : std::min(normal, 0x7C00u);
    return magnitude > 0x7F800000 ? 0x7FFF : result | (bits_of(value) >> 16 & 0x8000);
  }
};

struct BFloat16 {
  static constexpr const char* kName = "bf16";

  static float widen(u32 bits) { return float_of(bits << 16); }

  static u32 narrow(float value) {
    u32 bits = bits_of(value);
    return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

// Rounds `nearest + error` to the neighbour whose last bit is odd, unless it is exact. Narrowing that result gives
// what narrowing the exact value would.
inline float round_to_odd(float nearest, float error) {
  u32 bits = bits_of(nearest);
  u32 toward_zero = bits - ((bits ^ bits_of(error)) >> 31);
  return float_of(std::abs(error) > 0 ? toward_zero | 1 : bits);
}

// a + b, rounded to odd. The error comes from Knuth's two-sum.
inline float add_to_odd(float a, float b) {
  float sum = a + b;
  float part_of_b = sum - a;
  return round_to_odd(sum, (a - (sum - part_of_b)) + (b - part_of_b));
}

// PTX's `min` and `max` ignore one NaN, and take -0 to be less than +0.
template <class T>
T minimum(T a, T b) {
  return (b != b) | (a < b) | ((a == b) & (std::copysign(T(1), a) < 0)) ? a : b;
}

template <class T>
T maximum(T a, T b) {
  return (b != b) | (a > b) | ((a == b) & (std::copysign(T(1), a) > 0)) ? a : b;
}

// What the `.NaN` forms return.
inline float unless_nan(float a, float b, float result) { return (a != a) | (b != b) ? float_of(0x7FFFFFFF) : result; }

}  // namespace sim::ptx
