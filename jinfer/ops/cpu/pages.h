// The pages of the KV pool: writing a token into one, and multiplying rows of floats with one.
#pragma once

#include "vectors.h"

namespace jinfer {
namespace {

struct KvF32 {
  using Element = float;
  static INLINE F32 read(const void* from) { return load<F32>(from); }
  static INLINE void write(void* to, F32 value) { store(to, value); }
};

struct KvF16 {
  using Element = uint16_t;
  static INLINE F32 read(const void* from) { return load_halves(from); }
  static INLINE void write(void* to, F32 value) { store_halves(to, value); }
};

struct KvBf16 {
  using Element = uint16_t;
  static INLINE F32 read(const void* from) { return F32(__builtin_convertvector(load<Halves>(from), U32) << 16); }
  static INLINE void write(void* to, F32 value) {
    const U32 bits = U32(value);
    store(to, __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves));
  }
};

// Stores `size` numbers in a page, from element `first` on and `step` elements apart.
template <class Kv>
void write_page(void* page, int first, int step, const float* x, int size) {
  auto* to = static_cast<typename Kv::Element*>(page) + first;
  for (int i = 0; i < size; i += kLanes) {
    typename Kv::Element converted[kLanes];
    Kv::write(converted, load_some<F32>(x + i, size - i));
    if (step == 1 && size - i >= kLanes) memcpy(to + i, converted, sizeof converted);
    else for (int j = 0; j < min(kLanes, size - i); ++j) to[(i + j) * step] = converted[j];
  }
}

// out[r, :width] (+)= sum over i < depth of a[r, i] * page[i, :width], each lane summed in the order of i.
struct PageProduct {
  const float* a;
  int a_stride;
  const void *page, *next_page;  // the next one is fetched meanwhile
  int depth, width;
  float* out;  // its rows hold whole vectors
  int out_stride;
  bool adds;
};

template <class Kv, int kRows, int kVectors, bool kRagged = false>
INLINE void multiply_columns(const PageProduct& p, int column) {
  using Element = typename Kv::Element;
#define EACH UNROLL for (int r = 0; r < kRows; ++r) UNROLL for (int c = 0; c < kVectors; ++c)
  const Element* from = static_cast<const Element*>(p.page) + column;
  const Element* ahead = static_cast<const Element*>(p.next_page) + column;
  const float* a = p.a;
  const size_t a_stride = p.a_stride, width = p.width;
  F32 sums[kRows][kVectors] = {};
  if (p.adds) EACH sums[r][c] = load<F32>(p.out + r * p.out_stride + column + c * kLanes);
  for (const float* end = a + p.depth; a < end; ++a, from += width, ahead += width) {
    Element padded[kLanes] = {};
    if (kRagged) memcpy(padded, from, (width - column) * sizeof(Element));
    F32 b[kVectors];
    UNROLL for (int c = 0; c < kVectors; ++c) {
      if (c * kLanes * sizeof(Element) % 64 == 0) __builtin_prefetch(ahead + c * kLanes);
      b[c] = Kv::read(kRagged ? padded : from + c * kLanes);
    }
    EACH sums[r][c] = fma(splat(a[r * a_stride]), b[c], sums[r][c]);
  }
  EACH store(p.out + r * p.out_stride + column + c * kLanes, sums[r][c]);
#undef EACH
}

template <class Kv, int kRows>
void multiply_page(const PageProduct& p) {
  int column = 0;
  if constexpr (4 * kRows <= kAccumulators) {
    for (; column + 4 * kLanes <= p.width; column += 4 * kLanes) multiply_columns<Kv, kRows, 4>(p, column);
  }
  for (; column + 2 * kLanes <= p.width; column += 2 * kLanes) multiply_columns<Kv, kRows, 2>(p, column);
  for (; column < p.width; column += kLanes) {
    if (column + kLanes <= p.width) multiply_columns<Kv, kRows, 1>(p, column);
    else multiply_columns<Kv, kRows, 1, true>(p, column);
  }
}

constexpr int kTileRows = min(8, kAccumulators / 2);

// The keys or the values of one layer, whatever their type.
struct Pages {
  uint8_t* data;
  size_t head_bytes;  // one head of one page
  void (*write)(void* page, int first, int step, const float* x, int size);
  void (*multiply[kTileRows + 1])(const PageProduct&);  // by the number of rows

  Pages(void* pool, KvType type, int head_size) : data(static_cast<uint8_t*>(pool)) {
    if (type == KvType::kF32) bind<KvF32>(head_size);
    if (type == KvType::kF16) bind<KvF16>(head_size);
    if (type == KvType::kBf16) bind<KvBf16>(head_size);
  }

  template <class Kv>
  void bind(int head_size) {
    head_bytes = sizeof(typename Kv::Element) * kPageTokens * head_size;
    write = write_page<Kv>;
    for (int rows = 1; rows <= kTileRows; ++rows) {
      with_constant<kTileRows>(rows, [&](auto n) { multiply[rows] = multiply_page<Kv, decltype(n)::value>; });
    }
  }
};

}  // namespace
}  // namespace jinfer
