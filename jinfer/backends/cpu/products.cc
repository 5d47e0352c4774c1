// The matmul kernels of one level, for every format. See level.cc on linkage.
#include "matmul/crossed.h"

namespace jinfer {
namespace {

// Up to kPassTokens tokens, weights go from memory through registers. For more, they are unpacked into scratch memory,
// which register tiles then read, a band of columns at a time. Up to so many tokens, a band has so many groups: the
// narrow ones stay in the first cache, and the wide ones in the second. Yet more tokens take whole rows.
constexpr int kNarrowTokens = 96;
constexpr int kNarrowGroups = 8;
constexpr int kWideTokens = 512;
constexpr int kWideGroups = 192;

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

// Tokens' results lie too far apart for the processor's prefetcher.
INLINE void fetch_results(const Product& product, size_t token, int row) {
  UNROLL for (int i = 0; i < kTaskRows; i += 16) {
    __builtin_prefetch(product.out + token * product.matrix.rows + row + i, 1);
    if (product.residual) __builtin_prefetch(product.residual + token * product.matrix.rows + row + i);
  }
}

// Writes the results of a tile that starts at `token` and `row`.
template <int kTokens, int kPanels>
INLINE void finish(const Product& product, const F32 (&sums)[kTokens][kPanels], int token, int row) {
  F32 copy[kTokens * kPanels];  // so that the sums themselves stay in registers
  UNROLL for (int i = 0; i < kTokens * kPanels; ++i) copy[i] = sums[i / kPanels][i % kPanels];
  write_tile(product, copy, token, token + kTokens, row, row + kPanels * kLanes);
}

inline void copy_row(const float* x, int groups, uint8_t* input) { memcpy(input, x, groups * kGroup * sizeof(float)); }

template <class Coding, int kZero, int kPlanes>
void quantize_row(const float* x, int groups, uint8_t* input) {
  auto* out = reinterpret_cast<Input<Coding>*>(input);
  // In one loop, a group's chain of steps is too long for the processor to overlap it with the next.
  for (int g = 0; g < groups; ++g) out[g].scale = largest_magnitude(x + g * kGroup);
  for (int g = 0; g < groups; ++g) quantize<Coding, kZero, kPlanes>(x + g * kGroup, out[g].scale, out[g]);
  if constexpr (Crossed<Coding>::kExists) {
    for (int g = 0; g < groups; ++g) Crossed<Coding>::prepare(out[g]);
  }
}

// Formats that take the same input get the same function, by which neighbouring products know to share it.
template <class Format, class Coding = typename Format::Coding>
constexpr auto preparation() {
  if constexpr (Coding::kQuantized) return quantize_row<Coding, Format::kZero, Format::kPlanes>;
  else return copy_row;
}

struct Panel {
  Block first;
  const uint8_t* next;  // the panel that follows in the matrix
};

// The panel that starts at `row`. A ragged edge is first copied to `spare` and padded with zeros.
__attribute__((noinline)) Panel find_panel(const Matrix& matrix, int row, size_t stored, size_t whole, uint8_t* spare) {
  const uint8_t* data = matrix.data + row * stored;
  const bool ragged = row + kLanes > matrix.rows || stored != whole;
  if (ragged) {
    memset(spare, 0, kLanes * whole);
    for (int i = 0; i < min(kLanes, matrix.rows - row); ++i) memcpy(spare + i * whole, data + i * stored, stored);
  }
  return {{ragged ? spare : data, whole}, data + kLanes * stored};
}

template <class Format>
INLINE Panel panel_at(const Product& product, int row, uint8_t* spare) {
  const size_t whole = row_bytes<Format>(groups_of(product) * kGroup);
  return find_panel(product.matrix, row, row_bytes<Format>(product.matrix.columns), whole, spare);
}

// Asks for kBytes of memory, so that calls for the addresses in turn cover it all. With kTwice, each line is also asked
// for earlier, since a busy memory system drops requests. That takes a line from each of several pages, from which a
// core reads up to a quarter faster than from one.
template <int kBytes, bool kTwice>
INLINE void fetch_ahead(const uint8_t* address) {
  constexpr uintptr_t kPage = 4096;
  constexpr uintptr_t kLines = (kBytes + 63) / 64;
  constexpr uintptr_t kWindow = kLines * kPage;
  const uintptr_t offset = uintptr_t(address) % kWindow;
  const uint8_t* column = address - offset + kWindow + offset / kLines;
  UNROLL for (uintptr_t i = 0; i < kLines; ++i) if (kTwice) prefetch(column + i * kPage);
  UNROLL for (uintptr_t i = 0; i < kLines; ++i) prefetch(address + i * 64);
}

// Emits a panel's groups.
template <class Format, bool kFetchTwice = true, class Emit>
INLINE void scan_panel(const Panel& panel, size_t groups, const Emit& emit) {
  Block block = panel.first;
  // So many short streams of reads defeat the processor's prefetcher, so each group fetches a share of the next panel.
  constexpr int kGroups = Format::kValues / kGroup;
  constexpr int kShare = kLanes * Format::kBytes / kGroups;
  const uint8_t* ahead = panel.next;
  for (size_t first = 0; first < groups; first += kGroups) {
    Format::unpack(block, [&](int g, const typename Format::Group& group) LAMBDA {
      asm volatile("" : "+r"(ahead) : : "memory");  // keeps the compiler from gathering the prefetches
      fetch_ahead<kShare, kFetchTwice>(ahead);
      ahead += kShare;
      emit(first + g, group);
    });
    block.data += Format::kBytes;
  }
}

// Unpacks a panel into its place in a tile.
template <class Format, class Group>
__attribute__((noinline)) void store_panel(const Panel& panel, size_t groups, Group* out) {
  scan_panel<Format>(panel, groups, [&](size_t g, const auto& group) LAMBDA { out[g * kTilePanels] = group; });
}

template <class Format, int kTokens>
__attribute__((noinline)) void multiply_few(const Product& product, int first_row, uint8_t* spare) {
  using Coding = typename Format::Coding;
  constexpr bool kWaitsForMemory = 4 * kTokens <= kLanes;  // and otherwise for the arithmetic
  const size_t stride = groups_of(product);
  const auto* x = reinterpret_cast<const Input<Coding>*>(product.input);
  for (int row = first_row; row < min(first_row + kTaskRows, product.matrix.rows); row += kLanes) {
    F32 sums[kTokens][1] = {};
    const Panel panel = panel_at<Format>(product, row, spare);
    scan_panel<Format, kWaitsForMemory>(panel, stride, [&](size_t g, const auto& group) LAMBDA {
      accumulate<Coding>(&group, x + g, stride, sums);
    });
    finish(product, sums, 0, row);
  }
}

// The unpacked groups of a task's rows, from `first` up to `end`.
template <class Coding>
struct Band {
  const typename Coding::Group* weights;
  size_t first, end;
  F32 (*carried)[kTilePanels];  // each token's sums over the bands before
};

template <class Coding, int kTokens>
__attribute__((noinline)) void multiply_tile(const Product& product, const Band<Coding>& band, int token, int row) {
  constexpr int kPanels = kTilePanels;
  const size_t stride = groups_of(product);
  const auto* weights = band.weights;
  const auto* x = reinterpret_cast<const Input<Coding>*>(product.input) + token * stride;
  F32 sums[kTokens][kTilePanels] = {};
  if (band.first) EACH sums[t][p] = band.carried[token + t][p];
  if (band.end == stride) UNROLL for (int t = 0; t < kTokens; ++t) fetch_results(product, token + t, row);
  for (size_t g = band.first, end = band.end; g < end; ++g, weights += kTilePanels) {
    accumulate<Coding>(weights, x + g, stride, sums);
  }
  if (band.end == stride) return finish(product, sums, token, row);
  EACH band.carried[token + t][p] = sums[t][p];
}

template <class Format, class Coding>
void multiply_many(const Product& product, int row, uint8_t* memory) {
  const size_t groups = groups_of(product);
  const size_t width =
      product.tokens <= kNarrowTokens ? kNarrowGroups : product.tokens <= kWideTokens ? kWideGroups : groups;
  auto* weights = reinterpret_cast<typename Coding::Group*>(memory);
  uint8_t* spare = reinterpret_cast<uint8_t*>(weights + groups * kTilePanels);
  Panel panels[kTilePanels];
  for (int p = 0; p < kTilePanels; ++p) {
    panels[p] = panel_at<Format>(product, row + p * kLanes, spare + p * kLanes * row_bytes<Format>(groups * kGroup));
  }
  const uint8_t* ahead = panels[kTilePanels - 1].next;
  F32 carried[kWideTokens][kTilePanels];
  for (size_t first = 0; first < groups; first += width) {
    const Band<Coding> band{weights, first, min(groups, first + width), carried};
    const size_t bytes = row_bytes<Format>((band.end - first) * kGroup);
    for (int p = 0; p < kTilePanels; ++p, ahead += kLanes * bytes) {
      store_panel<Format>({panels[p].first, ahead}, band.end - first, weights + p);
      panels[p].first.data += bytes;
    }
    for (int token = 0; token < product.tokens; token += kTileTokens) {
      with_constant<kTileTokens>(min(kTileTokens, product.tokens - token), [&](auto tokens) {
        multiply_tile<Coding, decltype(tokens)::value>(product, band, token, row);
      });
    }
  }
}

template <class Format>
void multiply(const Product& product, int row, uint8_t* scratch) {
  using Coding = typename Format::Coding;
  if constexpr (Crossed<Coding>::kExists) {
    if (Crossed<Coding>::pays(product.tokens)) return multiply_many<Format, Crossed<Coding>>(product, row, scratch);
  }
  if (product.tokens > kPassTokens) return multiply_many<Format, Coding>(product, row, scratch);
  with_constant<kPassTokens>(product.tokens,
                             [&](auto n) { multiply_few<Format, decltype(n)::value>(product, row, scratch); });
}

// Writes the first `count` columns of a group's first row.
template <class Coding>
__attribute__((noinline)) void store_first_row(const typename Coding::Group& group, int zero, int planes, int count,
                                               float* out) {
  count = min(count, kGroup);
  ROLLED for (int i = 0; i < count; ++i) {
    if constexpr (Coding::kQuantized) {
      const int part = i * Coding::kParts / kGroup;
      const uint8_t code = group.codes[i / 4][0] >> i % 4 * 8;
      const float scaled = group.factors[part][0] * ((zero ? code : int8_t(code)) - zero);
      const float min = Coding::kMins ? group.factors[Coding::kMins * Coding::kParts + part][0] : 0;
      out[column_of(i, planes)] = scaled - min;
    } else {
      out[i] = group.values[i][0];
    }
  }
}

template <class Format>
void decode_row(const uint8_t* row, int columns, float* out) {
  constexpr int kGroups = Format::kValues / kGroup;
  for (int start = 0; start < columns; start += Format::kValues) {
    uint8_t block[Format::kBytes] = {};  // a row of floats may end inside a block
    memcpy(block, row + row_bytes<Format>(start), row_bytes<Format>(min(Format::kValues, columns - start)));
    typename Format::Group groups[kGroups * kTilePanels];
    store_panel<Format>({{block, 0}, row}, kGroups, groups);
    ROLLED for (int g = 0; g < kGroups; ++g) {
      store_first_row<typename Format::Coding>(groups[g * kTilePanels], Format::kZero, Format::kPlanes, columns - start,
                                               out + start + g * kGroup);
    }
  }
}

template <class Format>
constexpr FormatKernels kKernels = {
    Format::kValues,
    Format::kBytes,
    sizeof(Input<typename Format::Coding>),
    kTilePanels * sizeof(typename Crossed<typename Format::Coding>::Group) +
        kTaskRows * (row_bytes<Format>(kGroup) + 1),
    preparation<Format>(),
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
