// The jobs of hyper-connections. A row of the residual is `streams` runs of `width` numbers.
#pragma once

#include "../kernels.h"

namespace jinfer {

// y = each stream normalised; shares = 2 sigmoid(inject . y / streams)
struct OpenJob {
  int threads, tokens, streams, width;
  const float* x;
  Norm norm;
  const float* inject;  // [streams, streams * width]; or null, like the shares
  float *y, *shares;
};

struct SiluJob {
  int threads, tokens, width;
  const float* x;
  float scale;
  float* out;
};

// out = the mean over the streams of sigmoid(gates) * y
struct BlendJob {
  int threads, tokens, streams, width;
  const float *y, *gates;
  float* out;
};

// Stream m of x gains shares[m] * result.
struct AddJob {
  int threads, tokens, streams, width;
  const float *shares, *result;
  float* x;
};

struct Spans {
  const Span* first;
  int count;
};

// Each sequence's last `kept` rows of an input, oldest first. What it holds for positions before 0 is never read.
template <class T>
struct Window {
  Spans spans;
  const T* rows;  // [tokens, width]: the batch's
  T* stored;      // [slots, kept, width]
  int kept, width;
};

struct EmbedNgramsJob {
  int threads;
  Window<int32_t> tokens;  // which keeps one less than the highest order
  Matrix table;            // in a memory map
  const uint64_t* multipliers;
  const int32_t *moduli, *offsets;
  int heads, boundary;
  float* out;
};

// x += w + silu(convolution(norm(w))), where stream m of w is the value, gated by norm(keys)[m] . norm(x)[m]
struct NgramsJob {
  int threads, streams, width, taps;
  Window<float> window;  // over `normalised`
  const float *keys, *value;
  Norm key_norm, query_norm, last_norm;
  const float* convolution;  // [taps, streams * width]
  float *x, *normalised;
};

struct HyperKernels {
  void (*open)(const OpenJob&);
  void (*silu)(const SiluJob&);
  void (*blend)(const BlendJob&);
  void (*add)(const AddJob&);
  void (*slide)(const Window<int32_t>&);
  void (*embed_ngrams)(const EmbedNgramsJob&);
  void (*add_ngrams)(const NgramsJob&);
};

}  // namespace jinfer
