// One product of a matrix with some tokens, and the kernels that compute it for each format.
#pragma once

#include "../vectors.h"

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define THIS_LEVEL JOIN(level_, JINFER_LEVEL)

namespace jinfer {
inline namespace THIS_LEVEL {

constexpr int kGroup = 32;                       // columns that share a scale of the input
constexpr int kTaskRows = kTilePanels * kLanes;  // rows that a kernel takes at once

// out = (matrix . input + bias) * silu(out, if it gates) + residual
struct Product {
  Matrix matrix;
  int tokens;
  const uint8_t* input;  // [tokens, groups], as the format prepares it
  float* out;            // [tokens, matrix.rows]
  const float *bias, *residual;
  bool gates;
};

struct FormatKernels {
  int block_values, block_bytes;
  size_t input_bytes, scratch_bytes;  // for each group of columns
  // Brings one token, padded to whole groups, into the form that `multiply` reads.
  void (*prepare)(const float* x, int groups, uint8_t* input);
  // Computes kTaskRows rows from `row` on.
  void (*multiply)(const Product&, int row, uint8_t* scratch);
  void (*decode_row)(const uint8_t* row, int columns, float* out);

  size_t row_bytes(int columns) const { return size_t(columns) * block_bytes / block_values; }
};

// By GGUF's type id; null if there are none.
const FormatKernels* kernels_for(int format);

}  // namespace THIS_LEVEL
}  // namespace jinfer
