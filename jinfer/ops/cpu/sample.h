// Draws one token from each row of logits. jinfer/ops/sample.py defines the result.
#pragma once

#include <cstdint>

namespace jinfer {

// The fields follow `Settings` in sample.py.
struct Settings {
  float repeat_penalty, presence_penalty, frequency_penalty, top_p, min_p, temperature;
  int32_t repeat_last_n, top_k, logprobs;
  uint32_t seed_low, seed_high;
};

// The slot of a row's sequence, or -1 for no row; and the position of the token to draw.
struct Draw {
  int32_t slot, position;
};

struct SampleJob {
  int threads, rows, vocabulary, context, alternatives;
  const float* logits;  // [rows, vocabulary]
  const Draw* draws;
  const Settings* settings;  // [slots]
  const float* biases;       // [slots, vocabulary]
  int32_t* history;          // [slots, context]
  int32_t* tokens;           // [rows, 1 + alternatives]: the drawn token, then the likeliest
  float* logprobs;           // of the same
};

void sample_rows(const SampleJob& job);

}  // namespace jinfer
