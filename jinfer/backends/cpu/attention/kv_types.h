// The types of the KV cache. One head of one page is a matrix: [head size, tokens] for keys, and the transpose for
// values. A type reads a vector from a row of that matrix, and writes one token.
#pragma once

#include "../vectors.h"

namespace jinfer {
namespace {

// Where element i of the token in `slot` goes, for a token of `size` elements.
template <bool kKeys>
INLINE int place(int slot, int i, int size) { return kKeys ? i * kPageTokens + slot : slot * size + i; }

// Widens kLanes small integers.
template <class T>
INLINE I32 load_widened(const void* from) {
  int32_t wide[kLanes];
  for (int i = 0; i < kLanes; ++i) wide[i] = static_cast<const T*>(from)[i];
  return load<I32>(wide);
}

struct AsF32 {
  using Element = float;
  static INLINE F32 read(const void* from) { return load<F32>(from); }
  static INLINE void write(void* to, F32 value) { store(to, value); }
};

struct AsF16 {
  using Element = uint16_t;
  static INLINE F32 read(const void* from) { return load_halves(from); }
  static INLINE void write(void* to, F32 value) { store_halves(to, value); }
};

struct AsBf16 {
  using Element = uint16_t;
  static INLINE F32 read(const void* from) { return F32(U32(load_widened<uint16_t>(from)) << 16); }
  static INLINE void write(void* to, F32 value) {
    const U32 bits = U32(value);
    store(to, __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves));
  }
};

template <class As>
struct KvFloat {
  using Element = typename As::Element;
  static constexpr int kBits = 8 * sizeof(Element);
  static constexpr bool kScaled = false;

  static INLINE F32 read(const uint8_t* page, const float*, size_t row, size_t column, size_t width) {
    return As::read(page + (row * width + column) * sizeof(Element));
  }

  template <bool kKeys>
  static void write(uint8_t* page, uint16_t*, int slot, const float* x, int size) {
    Element* to = reinterpret_cast<Element*>(page);
    for (int i = 0; i < size; i += kLanes) {
      Element converted[kLanes];
      As::write(converted, load_some<F32>(x + i, size - i));
      if (!kKeys && size - i >= kLanes) memcpy(to + place<kKeys>(slot, i, size), converted, sizeof converted);
      else for (int j = 0; j < min(kLanes, size - i); ++j) to[place<kKeys>(slot, i + j, size)] = converted[j];
    }
  }
};

// Q8_0 and Q4_0: each 32 elements of a token have an F16 scale. In Q4_0, elements j and j + 16 share a byte.
template <int kBits_, bool kKeys>
struct KvQuantized {
  static constexpr int kBits = kBits_;
  static constexpr bool kScaled = true;

  static INLINE F32 read(const uint8_t* page, const float* scales, size_t row, size_t column, size_t width) {
    const F32 scale =
        kKeys ? load<F32>(scales + row / 32 * kPageTokens + column) : splat(scales[row * (width / 32) + column / 32]);
    if (kBits == 8) return to_float(load_widened<int8_t>(page + row * width + column)) * scale;
    const size_t element = kKeys ? row : column;
    const size_t byte = element / 32 * 16 + element % 16;
    const I32 bytes = load_widened<uint8_t>(page + (kKeys ? byte * width + column : row * (width / 2) + byte));
    return to_float((bytes >> int(element / 4 & 4) & 15) - 8) * scale;
  }

  template <bool>
  static void write(uint8_t* page, uint16_t* scales, int slot, const float* x, int size) {
    for (int block = 0; block < size / 32; ++block, x += 32) {
      float extreme = 0;
      for (int i = 0; i < 32; ++i)
        extreme = __builtin_fabsf(x[i]) > __builtin_fabsf(extreme) || x[i] != x[i] ? x[i] : extreme;
      const float scale = kBits == 8 ? __builtin_fabsf(extreme) / 127 : extreme / -8;
      const float inverse = __builtin_fabsf(scale) > 1e-30f ? 1 / scale : 0;
      uint16_t halves[kLanes];
      store_halves(halves, splat(scale));
      scales[place<kKeys>(slot, block, size / 32)] = halves[0];
      int32_t codes[32];
      for (int i = 0; i < 32; i += kLanes) store(codes + i, round_to_int(load<F32>(x + i) * inverse));
      for (int i = 0; i < 4 * kBits; ++i) {
        const int byte = kBits == 8 ? codes[i] : (min(codes[i], 7) + 8) | (min(codes[(i + 16) % 32], 7) + 8) << 4;
        page[place<kKeys>(slot, block * 4 * kBits + i, size * kBits / 8)] = byte;
      }
    }
  }
};

// Calls the body with the description of a type.
template <bool kKeys, class Body>
void with_kv_type(KvType type, const Body& body) {
  if (type == KvType::kF32) body(KvFloat<AsF32>{});
  if (type == KvType::kF16) body(KvFloat<AsF16>{});
  if (type == KvType::kBf16) body(KvFloat<AsBf16>{});
  if (type == KvType::kQ8_0) body(KvQuantized<8, kKeys>{});
  if (type == KvType::kQ4_0) body(KvQuantized<4, kKeys>{});
}

}  // namespace
}  // namespace jinfer
