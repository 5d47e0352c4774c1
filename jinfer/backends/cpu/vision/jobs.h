// The jobs of the vision encoder.
#pragma once

#include "../kernels.h"

namespace jinfer {

enum class Prologue { kNone, kLayerNorm, kGelu, kExactGelu };

// Normalises each run of `size` numbers in a row.
struct LayerNorm {
  const float *weight, *bias;
  int size;
  float epsilon;
};

// The products of prologue(x), a band of rows at a time.
struct VisionLinearJob {
  Prologue prologue;
  LayerNorm norm;
  float* band;  // [band_rows, columns]: room for the prologue's results
  int band_rows;
  LinearJob linear;
};

// Attention in which every patch sees all.
struct VisionAttentionJob {
  int threads, patches, heads, head_size;
  const float *q, *k, *v;  // [patches, heads, head_size]
  const float* angles;     // [patches, 2, head_size / 2]: cosines, then sines; or null
  float* by_head;          // room for the keys and the values, with patches and head_size raised to multiples of 8
  float* out;
};

struct VisionKernels {
  void (*linear)(const VisionLinearJob&);
  void (*attention)(const VisionAttentionJob&);
};

}  // namespace jinfer
