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

constexpr int kPageTokens = 32;
enum class KvType { kF32, kF16, kBf16 };

// One sequence's share of a batch: `count` rows from `row` on, at the positions from `position` on.
struct Span {
  int32_t row, count, position;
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
  void* keys;    // [pages, kv_heads, head_size, kPageTokens]
  void* values;  // [pages, kv_heads, kPageTokens, head_size]
  KvType key_type, value_type;
  float* out;
};

// The kernels built for one instruction set.
struct Level {
  const char* name;
  bool (*has_format)(int format);
  void (*embed)(const EmbedJob&);
  void (*linear)(const LinearJob&);
  void (*attention)(const AttentionJob&);
};

// The levels that this processor can run, fastest first; null past the last.
const Level* level(int index);

}  // namespace jinfer
