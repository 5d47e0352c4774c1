// Normalisation, then products with up to four matrices, then biases, gating or a residual: in one call.
#pragma once

#include "product.h"
#include "../threads.h"

namespace jinfer {
namespace {

// What it takes to run the products of one matrix.
struct Multiplier {
  const FormatKernels* format;
  int groups, tasks;

  Multiplier() = default;
  explicit Multiplier(const Matrix& matrix)
      : format(kernels_for(matrix.format)),
        groups(ceil_div(matrix.columns, kGroup)),
        tasks(ceil_div(matrix.rows, kTaskRows)) {}

  size_t input_bytes(size_t tokens) const { return tokens * groups * format->input_bytes; }
  size_t scratch_bytes() const { return whole_lines(groups * max(format->scratch_bytes, kGroup * sizeof(float))); }
};

// Copies one token to scratch memory, normalised and padded to whole groups.
inline const float* stage(const float* x, int columns, Norm norm, uint8_t* memory) {
  float* row = reinterpret_cast<float*>(memory);
  normalise(x, columns, norm, row);
  for (int i = columns; i % kGroup; ++i) row[i] = 0;
  return row;
}

void linear(const LinearJob& job) {
  Multiplier multipliers[kMaxProjections];
  size_t input_at[kMaxProjections];
  size_t input_bytes = 0;
  size_t thread_bytes = 0;
  const auto shares_input = [&](int i) {
    return i && multipliers[i].format->prepare == multipliers[i - 1].format->prepare;
  };
  int tasks = 0;
  for (int i = 0; i < job.count; ++i) {
    multipliers[i] = Multiplier(job.projections[i].matrix);
    input_at[i] = shares_input(i) ? input_at[i - 1] : input_bytes;
    input_bytes = input_at[i] + whole_lines(multipliers[i].input_bytes(job.tokens));
    thread_bytes = max(thread_bytes, multipliers[i].scratch_bytes());
    if (job.tokens && !(job.gated && i)) tasks += multipliers[i].tasks;
  }
  uint8_t* inputs = scratch(input_bytes + job.threads * thread_bytes);
  const auto memory_of = [&](int thread) { return inputs + input_bytes + thread * thread_bytes; };

  const int columns = job.projections[0].matrix.columns;
  parallel(job.threads, job.tokens, [&](int token, int thread) {
    const float* x = stage(job.x + size_t(token) * columns, columns, job.norm, memory_of(thread));
    for (int i = 0; i < job.count; ++i) {
      const Multiplier& m = multipliers[i];
      if (!shares_input(i)) m.format->prepare(x, m.groups, inputs + input_at[i] + m.input_bytes(token));
    }
  });

  parallel(job.threads, tasks, [&](int task, int thread) {
    int first = 0;
    while (task >= multipliers[first].tasks) task -= multipliers[first++].tasks;
    for (int i = first; i <= first + job.gated; ++i) {
      const Projection& p = job.projections[i];
      const Product product{p.matrix, job.tokens, inputs + input_at[i], p.out, p.bias, job.residual, i > first};
      multipliers[i].format->multiply(product, task * kTaskRows, memory_of(thread));
    }
  });
}

}  // namespace
}  // namespace jinfer
