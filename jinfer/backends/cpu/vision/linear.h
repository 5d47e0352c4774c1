// LayerNorm or GELU, then products with up to four matrices, for thousands of rows.
#pragma once

#include "../matmul/linear.h"
#include "jobs.h"
#include "words.h"

namespace jinfer {
namespace {

inline void layer_norm(const float* x, const LayerNorm& norm, float* __restrict out) {
  const int size = norm.size;
  F32 sum = {};
  F32 squares = {};
  for (int i = 0; i < size; i += kLanes) sum += load_some<F32>(x + i, size - i);
  const float mean = sum_lanes<float>(sum) / size;
  for (int i = 0; i < size; i += kLanes) {
    const F32 centred = lane_numbers() < size - i ? load_some<F32>(x + i, size - i) - mean : F32{};
    squares = fma(centred, centred, squares);
  }
  const float factor = 1 / __builtin_sqrtf(sum_lanes<float>(squares) / size + norm.epsilon);
  for (int i = 0; i < size; ++i) out[i] = (x[i] - mean) * factor * norm.weight[i] + norm.bias[i];
}

// (1 + tanh u) / 2 is the sigmoid of 2u.
INLINE F32 gelu(F32 x) { return x / (1.0f + exp(x * fma(x * x, splat(-0.0713548163f), splat(-1.5957691216f)))); }

inline const float* apply_prologue(const VisionLinearJob& job, const float* x, int columns, float* out) {
  if (job.prologue == Prologue::kNone) return x;
  if (job.prologue == Prologue::kLayerNorm) {
    for (int i = 0; i < columns; i += job.norm.size) layer_norm(x + i, job.norm, out + i);
  } else if (job.prologue == Prologue::kGelu) {
    for (int i = 0; i < columns; i += kLanes) {
      store_some(out + i, gelu(load_some<F32>(x + i, columns - i)), columns - i);
    }
  } else {
    for (int i = 0; i < columns; ++i) out[i] = 0.5f * x[i] * (1 + __builtin_erff(x[i] * 0.7071067812f));
  }
  return out;
}

void vision_linear(const VisionLinearJob& job) {
  const LinearJob& all = job.linear;
  const size_t columns = all.projections[0].matrix.columns;
  const bool in_words = suits_words(all);
  const int height = job.band_rows * (in_words ? 4 : 1);  // each band has to round the matrix anew
  for (size_t first = 0; first < size_t(all.tokens); first += height) {
    LinearJob band = all;
    band.tokens = min<int>(height, all.tokens - first);
    band.x += first * columns;
    if (band.residual) band.residual += first * band.projections[0].matrix.rows;
    for (int i = 0; i < band.count; ++i) band.projections[i].out += first * band.projections[i].matrix.rows;
    const auto input = [&](int row, float* temp) { return apply_prologue(job, band.x + row * columns, columns, temp); };
    if (in_words) {
      linear_in_words(band, input);
      continue;
    }
    if (job.prologue != Prologue::kNone) {
      parallel(band.threads, band.tokens, [&](int row, int) { input(row, job.band + row * columns); });
      band.x = job.band;
    }
    linear(band);
  }
}

}  // namespace
}  // namespace jinfer
