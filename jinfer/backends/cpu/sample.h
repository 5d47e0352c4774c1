// Samples one token from each row of logits. jinfer/ops/sample.py defines the result.
#pragma once

#include <cstdint>

namespace jinfer {

// These follow SAMPLERS in options/sampling.py.
enum Sampler : int32_t { kPenalties, kDry, kTopNSigma, kTopK, kTypical, kTopP, kMinP, kXtc, kTemperature, kSamplers };

// The fields follow SETTINGS in sample.py.
struct Settings {
  float repeat_penalty, presence_penalty, frequency_penalty, dry_multiplier, dry_base, top_n_sigma, typical_p, top_p,
      min_p, xtc_probability, xtc_threshold, temperature, dynatemp_range, dynatemp_exponent;
  int32_t repeat_last_n, dry_allowed_length, dry_penalty_last_n, top_k, min_keep, chain_length;
  uint32_t seed_low, seed_high;
  Sampler chain[kSamplers];
};

// The slot of a row's sequence, or -1 for no row; the position of the token to sample; the longest run that DRY counts.
struct SampleRow {
  int32_t slot, position, reach;
};

struct SampleJob {
  int threads, rows, vocabulary, context;
  const float* logits;  // [rows, vocabulary]
  const SampleRow* requests;
  const uint32_t* masks;     // [rows, a bit for each token]
  const Settings* settings;  // [slots]
  const float* biases;       // [slots, vocabulary]
  const uint32_t* breakers;  // [slots, a bit for each token]
  const int32_t* history;    // [slots, context]
  int32_t* tokens;           // [rows]
};

struct LogprobJob {
  int threads, rows, vocabulary, alternatives;
  const float* logits;   // [rows, vocabulary]
  const int32_t* sampled;  // [rows]; negative for no row
  int32_t* tokens;       // [rows, 1 + alternatives]: the sampled token, then the likeliest
  float* logprobs;       // of the same
};

void sample_rows(const SampleJob& job);
void logprob_rows(const LogprobJob& job);

}  // namespace jinfer
