// The pages of the KV cache: writing a token into one, and multiplying rows of floats with one.
#pragma once

#include "kv_types.h"

namespace jinfer {
namespace {

// One head of one page.
struct Page {
  uint8_t* data;
  uint16_t* scales;
};

// out[r, :width] (+)= sum over i < depth of a[r, i] * page[i, :width], each lane summed in the order of i.
struct PageProduct {
  const float* a;
  int a_stride;
  Page page, next_page;  // the next one is fetched meanwhile
  int depth, width;
  float* out;  // its rows hold whole vectors
  int out_stride;
  bool adds;
};

template <class Kv, int kRows, int kVectors, bool kRagged = false>
INLINE void multiply_columns(const PageProduct& p, const float* scales, size_t column) {
#define EACH UNROLL for (int r = 0; r < kRows; ++r) UNROLL for (int c = 0; c < kVectors; ++c)
  constexpr int kBytes = kVectors * kLanes * Kv::kBits / 8;
  const size_t a_stride = p.a_stride;
  const size_t width = p.width;
  const size_t depth = p.depth;
  const uint8_t* page = p.page.data;
  const uint8_t* ahead = p.next_page.data + column / (kVectors * kLanes) * depth * kBytes;
  const float* a = p.a;
  F32 sums[kRows][kVectors] = {};
  if (p.adds) EACH sums[r][c] = load<F32>(p.out + r * p.out_stride + column + c * kLanes);
  for (size_t i = 0; i < depth; ++i, ++a, ahead += kBytes) {
    UNROLL for (int line = 0; line < kBytes; line += 64) prefetch(ahead + line);
    F32 b[kVectors];
    if constexpr (kRagged) {
      uint8_t padded[kBytes] = {};
      memcpy(padded, page + (i * width + column) * Kv::kBits / 8, (width - column) * Kv::kBits / 8);
      b[0] = Kv::read(padded, nullptr, 0, 0, 0);
    } else {
      UNROLL for (int c = 0; c < kVectors; ++c) b[c] = Kv::read(page, scales, i, column + c * kLanes, width);
    }
    EACH sums[r][c] = fma(splat(a[r * a_stride]), b[c], sums[r][c]);
  }
  EACH store(p.out + r * p.out_stride + column + c * kLanes, sums[r][c]);
#undef EACH
}

template <class Kv, int kRows>
void multiply_page(const PageProduct& p) {
  float scales[Kv::kScaled ? kMaxQuantizedHead : 1];
  for (int i = 0; Kv::kScaled && i < p.depth * p.width / 32; i += kLanes) {
    store(scales + i, load_halves(p.page.scales + i));
    prefetch(p.next_page.scales + i);
  }
  int column = 0;
  if constexpr (4 * kRows <= kAccumulators) {
    for (; column + 4 * kLanes <= p.width; column += 4 * kLanes) multiply_columns<Kv, kRows, 4>(p, scales, column);
  }
  for (; column + 2 * kLanes <= p.width; column += 2 * kLanes) multiply_columns<Kv, kRows, 2>(p, scales, column);
  if constexpr (!Kv::kScaled) {
    for (; column + kLanes <= p.width; column += kLanes) multiply_columns<Kv, kRows, 1>(p, scales, column);
    if (column < p.width) multiply_columns<Kv, kRows, 1, true>(p, scales, column);
  }
}

constexpr int kTileRows = min(8, kAccumulators / 2);

// The keys or the values of one layer, whatever their type.
template <bool kKeys>
class Pages {
 public:
  void (*write)(uint8_t* page, uint16_t* scales, int slot, const float* x, int size);
  void (*multiply[kTileRows + 1])(const PageProduct&);  // by the number of rows

  Pages(KvArray array, int head_size) : array_(array), head_size_(head_size) {
    with_kv_type<kKeys>(array.type, [&](auto type) { bind<decltype(type)>(); });
  }

  // `index` counts the heads of all pages.
  Page operator[](size_t index) const {
    return {array_.data + index * bytes_,
            array_.scales ? array_.scales + index * head_size_ * kPageTokens / 32 : nullptr};
  }

 private:
  template <class Kv>
  void bind() {
    bytes_ = kPageTokens * head_size_ * Kv::kBits / 8;
    write = Kv::template write<kKeys>;
    for (int rows = 1; rows <= kTileRows; ++rows) {
      with_constant<kTileRows>(rows, [&](auto n) { multiply[rows] = multiply_page<Kv, decltype(n)::value>; });
    }
  }

  KvArray array_;
  size_t head_size_, bytes_ = 0;
};

}  // namespace
}  // namespace jinfer
