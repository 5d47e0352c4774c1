// Normalisation, then products with up to four matrices, then biases, gating or a residual: in one call.
#pragma once

#include "activations.h"
#include "threads.h"

namespace jinfer {
namespace {

constexpr int kTaskRows = kTilePanels * kLanes;

// For a few tokens, weights go from memory through registers, in up to three passes. For more, they are unpacked
// once into scratch memory, which register tiles then read.
constexpr int kPassTokens = 4, kFewTokens = 3 * kPassTokens;

// One projection of a job, with its prepared input.
struct Product {
  const LinearJob* job;
  int index, groups;
  uint8_t* input;  // [tokens, groups]
  void (*prepare)(const Product&, int token, const float* x);
  void (*multiply)(const Product&, int row, uint8_t* memory);

  const Projection& projection() const { return job->projections[index]; }

  // Writes the results of a tile that starts at `token` and `row`.
  template <int kTokens, int kPanels>
  INLINE void finish(const F32 (&sums)[kTokens][kPanels], int token, int row) const {
    F32 copy[kTokens * kPanels];  // so that the sums themselves stay in registers
    UNROLL for (int i = 0; i < kTokens * kPanels; ++i) copy[i] = sums[i / kPanels][i % kPanels];
    finish(copy, token, token + kTokens, row, row + kPanels * kLanes);
  }

  __attribute__((noinline)) void finish(const F32* sums, int token, int end_token, int first_row, int end_row) const {
    const Projection p = projection();
    const float* residual = job->residual;
    const bool gates = job->gated && index == 1;
    for (; token < end_token; ++token) {
      for (int row = first_row; row < end_row; row += kLanes) {
        F32 value = *sums++;
        const int count = p.matrix.rows - row;
        if (count <= 0) continue;
        const size_t at = size_t(token) * p.matrix.rows + row;
        if (p.bias) value += load_some<F32>(p.bias + row, count);
        if (gates) value *= silu(load_some<F32>(p.out + at, count));
        if (residual) value += load_some<F32>(residual + at, count);
        store_some(p.out + at, value, count);
      }
    }
  }
};

template <class Format>
void prepare_row(const Product& product, int token, const float* x) {
  Input<Format>* out = reinterpret_cast<Input<Format>*>(product.input) + size_t(token) * product.groups;
  for (int g = 0; g < product.groups; ++g) prepare<Format>(x + g * kGroup, out[g]);
}

// Emits the groups of the panel that starts at `row`. A ragged edge is first copied to `spare` and padded with zeros.
template <class Format, class Emit>
INLINE void scan_panel(const Product& product, int row, uint8_t* spare, const Emit& emit) {
  const Matrix& matrix = product.projection().matrix;
  const size_t stored = row_bytes<Format>(matrix.columns), whole = row_bytes<Format>(product.groups * kGroup);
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
  for (size_t first = 0, end = product.groups; first < end; first += kGroups) {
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
  const size_t stride = product.groups;
  const auto* x = reinterpret_cast<const Input<Format>*>(product.input) + token * stride;
  F32 sums[kTokens][1] = {};
  scan_panel<Format>(product, row, spare, [&](size_t g, const typename Format::Group& group) LAMBDA {
    accumulate<Format>(&group, x + g, stride, sums);
  });
  product.finish(sums, token, row);
}

template <class Format>
void multiply_few(const Product& product, int first_row, uint8_t* spare) {
  for (int row = first_row; row < min(first_row + kTaskRows, product.projection().matrix.rows); row += kLanes) {
    for (int token = 0; token < product.job->tokens; token += kPassTokens) {
      with_constant<kPassTokens>(min(kPassTokens, product.job->tokens - token), [&](auto tokens) {
        multiply_pass<Format, decltype(tokens)::value>(product, token, row, spare);
      });
    }
  }
}

template <class Format, int kTokens>
__attribute__((noinline)) void multiply_tile(const Product& product, const typename Format::Group* weights, int token,
                                             int row) {
  const size_t stride = product.groups;
  const auto* x = reinterpret_cast<const Input<Format>*>(product.input) + token * stride;
  F32 sums[kTokens][kTilePanels] = {};
  for (size_t g = 0; g < stride; ++g) accumulate<Format>(weights + g * kTilePanels, x + g, stride, sums);
  product.finish(sums, token, row);
}

template <class Format>
void multiply_many(const Product& product, int row, uint8_t* memory) {
  using Group = typename Format::Group;
  Group* weights = reinterpret_cast<Group*>(memory);
  uint8_t* spare = reinterpret_cast<uint8_t*>(weights + product.groups * kTilePanels);
  for (int p = 0; p < kTilePanels; ++p) {
    scan_panel<Format>(product, row + p * kLanes, spare,
                       [&](size_t g, const Group& group) LAMBDA { weights[g * kTilePanels + p] = group; });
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
      const auto multiply = job.tokens <= kFewTokens ? multiply_few<Format> : multiply_many<Format>;
      products[i] = {&job, i, groups, nullptr, prepare_row<Format>, multiply};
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
