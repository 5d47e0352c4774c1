// Normalisation, then products with up to four matrices, then biases, gating or a residual: in one call.
#pragma once

#include "activations.h"
#include "threads.h"

namespace jinfer {
namespace {

constexpr int kTaskRows = kTilePanels * kLanes;

// Up to so many tokens, weights go from memory through registers. Past it they are unpacked once, for register tiles.
constexpr int kFewTokens = 4;

// One projection of a job, with its prepared input.
struct Product {
  const LinearJob* job;
  int index, groups;
  uint8_t* input;  // [tokens, groups]
  void (*prepare)(const Product&, int token, const float* x);
  void (*multiply)(const Product&, int row, uint8_t* memory);

  const Projection& projection() const { return job->projections[index]; }

  // Writes the results of one token for the panel that starts at `row`.
  INLINE void finish(F32 sums, int token, int row) const {
    const Projection& p = projection();
    const int count = p.matrix.rows - row;
    if (count <= 0) return;
    const size_t at = size_t(token) * p.matrix.rows + row;
    if (p.bias) sums += load_some<F32>(p.bias + row, count);
    if (job->gated && index == 1) sums *= silu(load_some<F32>(p.out + at, count));
    if (job->residual) sums += load_some<F32>(job->residual + at, count);
    store_some(p.out + at, sums, count);
  }
};

template <class Format>
void prepare_row(const Product& product, int token, const float* x) {
  Input<Format>* out = reinterpret_cast<Input<Format>*>(product.input) + size_t(token) * product.groups;
  for (int g = 0; g < product.groups; ++g) prepare<Format>(x + g * kGroup, out[g]);
}

// Emits the groups of the panel that starts at `row`, while the next panel is fetched from memory in address order.
template <class Format, class Emit>
INLINE void scan_panel(const Product& product, int row, uint8_t* spare, const Emit& emit) {
  constexpr int kGroups = Format::kValues / kGroup, kAhead = kLanes * Format::kBytes / kGroups;
  const Matrix& matrix = product.projection().matrix;
  const size_t stored = row_bytes<Format>(matrix.columns), whole = row_bytes<Format>(product.groups * kGroup);
  Block block{matrix.data + row * stored, whole};
  const uint8_t* ahead = block.data + kLanes * stored;
  if (row + kLanes > matrix.rows || stored != whole) {  // a ragged edge is padded with zeros
    memset(spare, 0, kLanes * whole);
    for (int i = 0; i < min(kLanes, matrix.rows - row); ++i) memcpy(spare + i * whole, block.data + i * stored, stored);
    block.data = spare;
  }
  for (int first = 0, end = product.groups; first < end; first += kGroups, block.data += Format::kBytes) {
    Format::unpack(block, [&](int g, const typename Format::Group& group) LAMBDA {
      UNROLL for (int i = 0; i < kAhead; i += 64) __builtin_prefetch(ahead + i, 0, 2);
      ahead += kAhead;
      emit(first + g, group);
    });
  }
}

template <class Format, int kTokens>
void multiply_few(const Product& product, int first_row, uint8_t* spare) {
  const auto* x = reinterpret_cast<const Input<Format>*>(product.input);
  const size_t stride = product.groups;
  for (int row = first_row; row < min(first_row + kTaskRows, product.projection().matrix.rows); row += kLanes) {
    F32 sums[kTokens][1] = {};
    scan_panel<Format>(product, row, spare, [&](int g, const typename Format::Group& group) LAMBDA {
      accumulate<Format>(&group, x + g, stride, sums);
    });
    UNROLL for (int t = 0; t < kTokens; ++t) product.finish(sums[t][0], t, row);
  }
}

template <class Format, int kTokens>
__attribute__((noinline)) void multiply_tile(const Product& product, const typename Format::Group* weights, int token,
                                             int row) {
  const size_t stride = product.groups;
  const auto* x = reinterpret_cast<const Input<Format>*>(product.input) + token * stride;
  F32 sums[kTokens][kTilePanels] = {};
  for (size_t g = 0; g < stride; ++g) accumulate<Format>(weights + g * kTilePanels, x + g, stride, sums);
  F32 results[kTokens][kTilePanels];  // a copy, so that indexing it does not force the sums into memory
  UNROLL for (int t = 0; t < kTokens; ++t) UNROLL for (int p = 0; p < kTilePanels; ++p) results[t][p] = sums[t][p];
  _Pragma("GCC unroll 1") for (int t = 0; t < kTokens; ++t) {
    for (int p = 0; p < kTilePanels; ++p) product.finish(results[t][p], token + t, row + p * kLanes);
  }
}

template <class Format>
void multiply_many(const Product& product, int row, uint8_t* memory) {
  using Group = typename Format::Group;
  Group* weights = reinterpret_cast<Group*>(memory);
  uint8_t* spare = reinterpret_cast<uint8_t*>(weights + product.groups * kTilePanels);
  for (int p = 0; p < kTilePanels; ++p) {
    scan_panel<Format>(product, row + p * kLanes, spare,
                       [&](int g, const Group& group) LAMBDA { weights[g * kTilePanels + p] = group; });
  }
  for (int token = 0; token < product.job->tokens; token += kTileTokens) {
    with_constant<kTileTokens>(min(kTileTokens, product.job->tokens - token), [&](auto tokens) {
      multiply_tile<Format, decltype(tokens)::value>(product, weights, token, row);
    });
  }
}

void linear(const LinearJob& job) {
  if (job.tokens == 0) return;
  const int columns = job.projections[0].matrix.columns, groups = ceil_div(columns, kGroup);

  // Neighbours of one format share their prepared input.
  Product products[kMaxProjections];
  size_t input_at[kMaxProjections], input_bytes = 0, thread_bytes = groups * sizeof(FloatInput);
  const auto shares_input = [&](int i) {
    return i > 0 && job.projections[i].matrix.format == job.projections[i - 1].matrix.format;
  };
  for (int i = 0; i < job.count; ++i) {
    with_format(job.projections[i].matrix.format, [&](auto format) {
      using Format = decltype(format);
      products[i] = {&job, i, groups, nullptr, prepare_row<Format>, multiply_many<Format>};
      with_constant<kFewTokens>(job.tokens, [&](auto n) { products[i].multiply = multiply_few<Format, decltype(n)::value>; });
      input_at[i] = shares_input(i) ? input_at[i - 1] : input_bytes;
      input_bytes = input_at[i] + whole_lines(sizeof(Input<Format>) * groups * job.tokens);
      const size_t unpacked = sizeof(typename Format::Group) * groups * kTilePanels;
      thread_bytes = max(thread_bytes, whole_lines(unpacked + kLanes * row_bytes<Format>(groups * kGroup)));
    });
  }
  uint8_t* inputs = scratch(input_bytes + job.threads * thread_bytes);
  const auto memory_of = [&](int thread) { return inputs + input_bytes + thread * thread_bytes; };
  for (int i = 0; i < job.count; ++i) products[i].input = inputs + input_at[i];

  parallel(job.threads, job.tokens, [&](int token, int thread) {
    float* row = reinterpret_cast<float*>(memory_of(thread));
    normalise(job.x + size_t(token) * columns, columns, job.norm, row);
    for (int i = columns; i < groups * kGroup; ++i) row[i] = 0;
    for (int i = 0; i < job.count; ++i) {
      if (!shares_input(i)) products[i].prepare(products[i], token, row);
    }
  });

  const auto tasks_of = [&](int i) { return ceil_div(job.projections[i].matrix.rows, kTaskRows); };
  int tasks = 0;
  for (int i = 0; i < (job.gated ? 1 : job.count); ++i) tasks += tasks_of(i);
  parallel(job.threads, tasks, [&](int task, int thread) {
    int i = 0;
    while (task >= tasks_of(i)) task -= tasks_of(i++);
    products[i].multiply(products[i], task * kTaskRows, memory_of(thread));
    if (job.gated) products[1].multiply(products[1], task * kTaskRows, memory_of(thread));
  });
}

}  // namespace
}  // namespace jinfer
