// The jobs that the kernels take: plain pointers and sizes, with nothing of XLA in them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jinfer {

// A weight matrix as GGUF stores it: `rows` rows of whole blocks of the type `format`.
struct Matrix {
  const uint8_t* data;
  int format, rows, columns;
};

// RMS normalisation; a null weight means none.
struct Norm {
  const float* weight;
  float epsilon;
};

struct EmbedJob {
  int threads, tokens;
  Matrix table;
  const int32_t* ids;
  float* out;
};

constexpr int kMaxProjections = 4;

struct Projection {
  Matrix matrix;
  const float* bias;  // or null
  float* out;         // [tokens, matrix.rows]
};

struct LinearJob {
  int threads, tokens;
  const float* x;
  Norm norm;
  int count;
  Projection projections[kMaxProjections];
  bool gated;             // two projections with one output: silu(first) * second
  const float* residual;  // added to the only output; or null
};

// The matrices of all experts: that of expert e is `first`, moved on by first_row + e * row_step rows.
struct ExpertWeights {
  Matrix first;
  int first_row, row_step;
};

// out = x + the chosen experts' outputs + sigmoid(shared_logit) * shared
struct ExpertsJob {
  int threads, tokens, experts, used;
  const float* x;
  Norm norm;
  const float *router, *shared, *shared_logit;
  ExpertWeights gate, up, down;
  float* out;
  bool adds_input;  // if not, x is left out of the sum
};

constexpr int kPageTokens = 32;
constexpr int kMaxQuantizedHead = 1024;
enum class KvType { kF32, kF16, kBf16, kQ8_0, kQ4_0 };

struct KvArray {
  uint8_t* data;
  uint16_t* scales;  // null for floats
  KvType type;
};

// One sequence's share of a batch: `count` rows from `row` on, at the positions from `position` on.
// `slot` holds its recurrent state; if it is negative, ~slot does, and is only read. Any span may have no rows.
struct Span {
  int32_t row, count, position, slot;
};

struct AttentionJob {
  int threads, heads, kv_heads, head_size;
  const float *q, *k, *v;
  Norm q_norm, k_norm;
  const float* rotation;  // [tokens, 2, pairs]: cosines, then sines
  int pairs;
  bool interleaved;  // pairs are neighbours, rather than `pairs` apart
  const Span* spans;
  int span_count;
  const int32_t* pages;  // [span_count, pages_per_span]
  int pages_per_span;
  KvArray keys;    // [pages, kv_heads, head_size, kPageTokens]
  KvArray values;  // [pages, kv_heads, kPageTokens, head_size]
  bool gated;      // in q, each head's query is followed by a gate for its output
  bool causal;     // if not, a row sees all of its span
  int window;      // if not 0, a row sees no key that is so many positions behind it, or more
  float* out;      // null, like q, if keys and values are only stored
};

struct DeltaJob {
  int threads, key_heads, value_heads, size, taps;
  const float *mixed, *gate, *beta, *alpha;
  const float *convolution, *decay, *alpha_bias;
  Norm norm;
  const Span* spans;
  int span_count;
  float* windows;     // [slots, taps - 1, channels]
  float* states;      // [slots, value_heads, size, size]
  float* out;         // null, like the gate, if only the state is wanted
  bool sigmoid_gate;  // rather than silu
};

// The kernels built for one instruction set.
struct Level {
  const char* name;
  bool (*has_format)(int format);
  void (*embed)(const EmbedJob&);
  void (*linear)(const LinearJob&);
  void (*attention)(const AttentionJob&);
  void (*delta_net)(const DeltaJob&);
  void (*experts)(const ExpertsJob&);
  const struct VisionKernels& vision;
  const struct SparseKernels& sparse;
  const struct HyperKernels& hyper;
};

// The levels that this processor can run, fastest first; null past the last.
const Level* level(int index);

}  // namespace jinfer
