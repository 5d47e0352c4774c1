// The jobs of sparse attention.
#pragma once

#include "../kernels.h"

namespace jinfer {

// Records the new tokens, and chooses for each the `most` groups with the best scores.
struct IndexerJob {
  int threads, heads, size, group, most;
  const float *q, *k;
  Norm q_norm, k_norm;
  const float* rotation;  // as in an AttentionJob
  int pairs;
  bool interleaved;
  const Span* spans;
  int span_count;
  const int32_t* pages;
  int pages_per_span;
  bool halves;      // whether the next two hold F16, rather than F32
  void* keys;       // [pages, size, kPageTokens / group]
  void* parts;      // [pages, kPageTokens, size]: raw keys, and in a group's last place the angles of its first token
  int32_t* chosen;  // [tokens, most], ascending; null, like q, if the tokens are only recorded
};

// A token reads the groups chosen for it, and the tokens after its last complete group. Keys lie as values do.
struct SparseJob {
  AttentionJob attention;
  int group, most;
  const int32_t* chosen;
};

struct SparseKernels {
  void (*indexer)(const IndexerJob&);
  void (*attention)(const SparseJob&);
};

}  // namespace jinfer
