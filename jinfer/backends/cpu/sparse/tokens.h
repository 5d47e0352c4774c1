// Products of a few heads with a list of tokens that lie anywhere in the KV cache.
#pragma once

#include "../attention/pages.h"

namespace jinfer {
namespace {

constexpr int kTileHeads = kAccumulators / 2;
constexpr int kScoreWidth = ceil_div(kTileHeads, kLanes) * kLanes;  // a token's scores: one head to a lane
constexpr int kRunTokens = 32;                                      // that are multiplied at a time
constexpr int kTokensAhead = 2 * kRunTokens;                        // that must follow them in the list

struct TokenProduct {
  const Page* tokens;  // each one's own key or value
  int count, size;
  float* scores;  // [count, kScoreWidth]
  float* heads;   // the queries, as [size / kLanes, kTileHeads, kLanes]; or the sums, `stride` apart
  int stride;
  bool adds;
};

// A run of tokens of one type, with their scales as floats. While it is multiplied, the next run is fetched.
template <class Kv>
class TokenRun {
 public:
  explicit TokenRun(const TokenProduct& p) : tokens_(p.tokens), size_(p.size), ahead_(p.tokens + kRunTokens) {
    // Scattered tokens miss the TLB too, so the walks for the run after the next begin now.
    for (int i = 0; i < p.count; i += 4) {
      prefetch(tokens_[i + kTokensAhead].data);
      if (Kv::kScaled) prefetch(tokens_[i + kTokensAhead].scales);
    }
    if constexpr (Kv::kScaled) {
      uint16_t halves[kRunTokens * kMaxQuantizedHead / 32];
      const int blocks = size_ / 32;
      for (int i = 0; i < p.count; ++i) {
        memcpy(halves + i * blocks, tokens_[i].scales, blocks * sizeof(uint16_t));
        prefetch(ahead_[i].scales);
      }
      for (int i = 0; i < p.count * blocks; i += kLanes) store(scales_ + i, load_halves(halves + i));
    }
  }

  template <bool kRagged = false>
  INLINE F32 read(size_t i, size_t column) const {
    if constexpr (!kRagged) return Kv::read(tokens_[i].data, scales_ + i * (size_ / 32), 0, column, 0);
    uint8_t padded[kLanes * Kv::kBits / 8] = {};
    memcpy(padded, tokens_[i].data + column * Kv::kBits / 8, min<size_t>(kLanes, size_ - column) * Kv::kBits / 8);
    return Kv::read(padded, nullptr, 0, 0, 0);
  }

  // Fetches so many more numbers, in the order in which they lie, since memory is fastest that way.
  template <int kCount>
  INLINE void fetch() {
    const uint8_t* start = ahead_->data + fetched_ * Kv::kBits / 8;
    UNROLL for (int line = 0; line < kCount * Kv::kBits / 8; line += 64) prefetch(start + line);
    if ((fetched_ += kCount) >= size_) fetched_ = 0, ++ahead_;
  }

 private:
  const Page* const tokens_;
  const size_t size_;
  const Page* ahead_;
  size_t fetched_ = 0;
  float scales_[Kv::kScaled ? kRunTokens * kMaxQuantizedHead / 32 : 1];
};

// Adds a vector's groups of four lanes, by halving.
template <int kCount = kLanes, class V>
INLINE Vector<float, 4>::Type sum_quads(V value) {
  if constexpr (kCount == 4) {
    return value;
  } else {
    typename Vector<float, kCount / 2>::Type halves[2];
    memcpy(halves, &value, sizeof value);
    return sum_quads<kCount / 2>(halves[0] + halves[1]);
  }
}

// Writes the sum of each vector's lanes, four at a time.
template <int kCount>
INLINE void store_sums(const F32 (&vectors)[kCount], float* out) {
  const auto two = [&](int i) LAMBDA {
    if (i >= kCount) return U32{};
    const U32 a = U32(vectors[i]);
    const U32 b = U32(vectors[i + 1]);
    return U32(F32(zip_low32(a, b)) + F32(zip_high32(a, b)));
  };
  UNROLL for (int i = 0; i < kCount; i += 4) {
    const U32 a = two(i);
    const U32 b = two(i + 2);
    store(out + i, sum_quads(F32(zip_low64(a, b)) + F32(zip_high64(a, b))));
  }
}

// scores[i, h] = queries[h] . keys[i], for an even count of keys
template <class Kv, int kHeads>
void score_tokens(const TokenProduct& p) {
  TokenRun<Kv> keys(p);
  const size_t size = p.size;
  for (int i = 0; i < p.count; i += 2) {
    F32 first[kHeads] = {};
    F32 second[kHeads] = {};
    const auto add = [&](size_t column, F32 a, F32 b) LAMBDA {
      UNROLL for (int h = 0; h < kHeads; ++h) {
        const F32 query = load<F32>(p.heads + column * kTileHeads + h * kLanes);
        first[h] = fma(query, a, first[h]);
        second[h] = fma(query, b, second[h]);
      }
    };
    size_t column = 0;
    for (; column + 32 <= size; column += 32) {
      keys.template fetch<32>(), keys.template fetch<32>();
      UNROLL for (int c = 0; c < 32; c += kLanes) {
        add(column + c, keys.read(i, column + c), keys.read(i + 1, column + c));
      }
    }
    if constexpr (!Kv::kScaled) {
      for (; column < size; column += kLanes) {
        add(column, keys.template read<true>(i, column), keys.template read<true>(i + 1, column));
      }
    }
    store_sums(first, p.scores + i * kScoreWidth), store_sums(second, p.scores + (i + 1) * kScoreWidth);
  }
}

template <class Kv, int kHeads, int kVectors, bool kRagged>
INLINE void weigh_columns(const TokenProduct& p, TokenRun<Kv>& values, size_t column) {
#define EACH UNROLL for (int h = 0; h < kHeads; ++h) UNROLL for (int c = 0; c < kVectors; ++c)
  F32 sums[kHeads][kVectors] = {};
  if (p.adds) EACH sums[h][c] = load<F32>(p.heads + h * p.stride + column + c * kLanes);
  for (size_t i = 0, count = p.count; i < count; ++i) {
    values.template fetch<kVectors * kLanes>();
    F32 value[kVectors];
    UNROLL for (int c = 0; c < kVectors; ++c) value[c] = values.template read<kRagged>(i, column + c * kLanes);
    EACH sums[h][c] = fma(splat(p.scores[i * kScoreWidth + h]), value[c], sums[h][c]);
  }
  EACH store(p.heads + h * p.stride + column + c * kLanes, sums[h][c]);
#undef EACH
}

// sums[h] (+)= sum over i of scores[i, h] * values[i], in the order of i
template <class Kv, int kHeads>
void weigh_tokens(const TokenProduct& p) {
  TokenRun<Kv> values(p);
  int column = 0;
  for (; column + 2 * kLanes <= p.size; column += 2 * kLanes) weigh_columns<Kv, kHeads, 2, false>(p, values, column);
  if constexpr (!Kv::kScaled) {
    for (; column < p.size; column += kLanes) weigh_columns<Kv, kHeads, 1, true>(p, values, column);
  }
}

// The keys or the values of a layer, token by token, whatever their type. They take an even number of heads.
class Tokens {
 public:
  void (*score)(const TokenProduct&) = nullptr;
  void (*weigh)(const TokenProduct&) = nullptr;

  Tokens(KvArray array, int head_size, int heads) : array_(array), blocks_(array.scales ? head_size / 32 : 0) {
    with_kv_type<false>(array.type, [&](auto type) {
      using Kv = decltype(type);
      bytes_ = head_size * Kv::kBits / 8;
      with_constant<kTileHeads / 2>(heads / 2, [&](auto pairs) {
        score = score_tokens<Kv, 2 * decltype(pairs)::value>;
        weigh = weigh_tokens<Kv, 2 * decltype(pairs)::value>;
      });
    });
  }

  // `index` counts the tokens of all heads of all pages.
  Page operator[](size_t index) const { return {array_.data + index * bytes_, array_.scales + index * blocks_}; }

 private:
  KvArray array_;
  size_t blocks_, bytes_ = 0;
};

}  // namespace
}  // namespace jinfer
