// The matmul kernels of one level, for every format. See level.cc on linkage.
#include "activations.h"

namespace jinfer {
namespace {

// For a few tokens, weights go from memory through registers, in up to three passes. For more, they are unpacked
// once into scratch memory, which register tiles then read.
constexpr int kPassTokens = 4, kFewTokens = 3 * kPassTokens;

INLINE int groups_of(const Product& product) { return ceil_div(product.matrix.columns, kGroup); }

__attribute__((noinline)) void write_tile(const Product& product, const F32* sums, int token, int end_token,
                                          int first_row, int end_row) {
  const Product p = product;  // a copy, which the stores cannot change
  for (; token < end_token; ++token) {
    for (int row = first_row; row < end_row; row += kLanes) {
      F32 value = *sums++;
      const int count = p.matrix.rows - row;
      if (count <= 0) continue;
      const size_t at = size_t(token) * p.matrix.rows + row;
      if (p.bias) value += load_some<F32>(p.bias + row, count);
      if (p.gates) value *= silu(load_some<F32>(p.out + at, count));
      if (p.residual) value += load_some<F32>(p.residual + at, count);
      store_some(p.out + at, value, count);
    }
  }
}

// Writes the results of a tile that starts at `token` and `row`.
template <int kTokens, int kPanels>
INLINE void finish(const Product& product, const F32 (&sums)[kTokens][kPanels], int token, int row) {
  F32 copy[kTokens * kPanels];  // so that the sums themselves stay in registers
  UNROLL for (int i = 0; i < kTokens * kPanels; ++i) copy[i] = sums[i / kPanels][i % kPanels];
  write_tile(product, copy, token, token + kTokens, row, row + kPanels * kLanes);
}

template <class Format>
void prepare_row(const float* x, int groups, uint8_t* input) {
  for (int g = 0; g < groups; ++g) prepare<Format>(x + g * kGroup, reinterpret_cast<Input<Format>*>(input)[g]);
}

// Emits the groups of the panel that starts at `row`. A ragged edge is first copied to `spare` and padded with zeros.
template <class Format, class Emit>
INLINE void scan_panel(const Product& product, int row, uint8_t* spare, const Emit& emit) {
  const Matrix& matrix = product.matrix;
  const size_t stored = row_bytes<Format>(matrix.columns), whole = row_bytes<Format>(groups_of(product) * kGroup);
  const uint8_t* data = matrix.data + row * stored;
  const bool ragged = row + kLanes > matrix.rows || stored != whole;
  if (ragged) {
    memset(spare, 0, kLanes * whole);
    for (int i = 0; i < min(kLanes, matrix.rows - row); ++i) memcpy(spare + i * whole, data + i * stored, stored);
  }
  Block block{ragged ? spare : data, whole};
  // So many streams of reads defeat the processor's prefetcher. Instead, the next panel is fetched in the order of
  // its addresses, a little with each group. A busy memory system drops requests, so each line is asked for twice.
  constexpr int kGroups = Format::kValues / kGroup, kShare = kLanes * Format::kBytes / kGroups;
  const uint8_t* ahead = data + kLanes * stored;
  for (size_t first = 0, end = groups_of(product); first < end; first += kGroups) {
    Format::unpack(block, [&](int g, const typename Format::Group& group) LAMBDA {
      asm volatile("" : "+r"(ahead) : : "memory");  // keeps the compiler from gathering the prefetches
      UNROLL for (int i = 0; i < kShare; i += 64) prefetch(ahead + i), prefetch(ahead + i + 4096);
      ahead += kShare;
      emit(first + g, group);
    });
    block.data += Format::kBytes;
  }
}

template <class Format, int kTokens>
__attribute__((noinline)) void multiply_pass(const Product& product, int token, int row, uint8_t* spare) {
  const size_t stride = groups_of(product);
  const auto* x = reinterpret_cast<const Input<Format>*>(product.input) + token * stride;
  F32 sums[kTokens][1] = {};
  scan_panel<Format>(product, row, spare, [&](size_t g, const typename Format::Group& group) LAMBDA {
    accumulate<Format>(&group, x + g, stride, sums);
  });
  finish(product, sums, token, row);
}

template <class Format>
void multiply_few(const Product& product, int first_row, uint8_t* spare) {
  for (int row = first_row; row < min(first_row + kTaskRows, product.matrix.rows); row += kLanes) {
    for (int token = 0; token < product.tokens; token += kPassTokens) {
      with_constant<kPassTokens>(min(kPassTokens, product.tokens - token), [&](auto tokens) {
        multiply_pass<Format, decltype(tokens)::value>(product, token, row, spare);
      });
    }
  }
}

template <class Format, int kTokens>
__attribute__((noinline)) void multiply_tile(const Product& product, const typename Format::Group* weights, int token,
                                             int row) {
  const size_t stride = groups_of(product);
  const auto* x = reinterpret_cast<const Input<Format>*>(product.input) + token * stride;
  F32 sums[kTokens][kTilePanels] = {};
  for (size_t g = 0; g < stride; ++g) accumulate<Format>(weights + g * kTilePanels, x + g, stride, sums);
  finish(product, sums, token, row);
}

template <class Format>
void multiply_many(const Product& product, int row, uint8_t* memory) {
  using Group = typename Format::Group;
  Group* weights = reinterpret_cast<Group*>(memory);
  uint8_t* spare = reinterpret_cast<uint8_t*>(weights + groups_of(product) * kTilePanels);
  for (int p = 0; p < kTilePanels; ++p) {
    scan_panel<Format>(product, row + p * kLanes, spare,
                       [&](size_t g, const Group& group) LAMBDA { weights[g * kTilePanels + p] = group; });
  }
  for (int token = 0; token < product.tokens; token += kTileTokens) {
    with_constant<kTileTokens>(min(kTileTokens, product.tokens - token), [&](auto tokens) {
      multiply_tile<Format, decltype(tokens)::value>(product, weights, token, row);
    });
  }
}

template <class Format>
void multiply(const Product& product, int row, uint8_t* scratch) {
  (product.tokens <= kFewTokens ? multiply_few<Format> : multiply_many<Format>)(product, row, scratch);
}

// Column `i` of a group's first row.
template <class Format>
INLINE float weight(const typename Format::Group& group, int i) {
  if constexpr (Format::kQuantized) {
    const int part = i * Format::kParts / kGroup;
    const uint8_t code = group.codes[i / 4][0] >> i % 4 * 8;
    const float scaled = group.factors[part][0] * ((Format::kZero ? code : int8_t(code)) - Format::kZero);
    return Format::kMins ? scaled - group.factors[Format::kMins * Format::kParts + part][0] : scaled;
  } else {
    return group.values[i][0];
  }
}

template <class Format>
__attribute__((noinline)) void store_first_row(const typename Format::Group& group, int count, float* out) {
  for (int i = 0; i < min(count, kGroup); ++i) out[i] = weight<Format>(group, i);
}

template <class Format>
void decode_row(const uint8_t* row, int columns, float* out) {
  for (int start = 0; start < columns; start += Format::kValues) {
    uint8_t block[Format::kBytes] = {};  // a row of floats may end inside a block
    memcpy(block, row + row_bytes<Format>(start), row_bytes<Format>(min(Format::kValues, columns - start)));
    Format::unpack(Block{block, 0}, [&](int g, const typename Format::Group& group) LAMBDA {
      store_first_row<Format>(group, columns - start, out + start + g * kGroup);
    });
  }
}

template <class Format>
constexpr FormatKernels kKernels = {
    Format::kValues,
    Format::kBytes,
    sizeof(Input<Format>),
    kTilePanels * sizeof(typename Format::Group) + kLanes * (row_bytes<Format>(kGroup) + 1),
    prepare_row<Format>,
    multiply<Format>,
    decode_row<Format>,
};

}  // namespace

const FormatKernels* THIS_LEVEL::kernels_for(int format) {
  const FormatKernels* found = nullptr;
  with_format(format, [&](auto description) { found = &kKernels<decltype(description)>; });
  return found;
}

}  // namespace jinfer
