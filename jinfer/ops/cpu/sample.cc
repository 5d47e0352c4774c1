#include "sample.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "threads.h"

namespace jinfer {
namespace {

struct Candidate {
  float logit;
  int32_t token;

  bool operator<(const Candidate& other) const {  // better first
    return logit != other.logit ? logit > other.logit : token < other.token;
  }
};

uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

float gumbel_noise(const Settings& settings, uint32_t position, uint32_t token) {
  const uint32_t key = mix(mix(mix(settings.seed_low + 0x9e3779b9u) + settings.seed_high) + position);
  const uint32_t bits = mix(mix(key + token * 0x9e3779b9u) ^ mix(key + settings.seed_low));
  return -std::log(-std::log(((bits >> 9) + 0.5f) * 0x1p-23f));
}

// Puts the best `count` tokens in order at the front of `out`, which has room for all.
void select_best(const float* logits, int size, int count, Candidate* out) {
  constexpr int kRun = 32;
  for (int i = 0; i < count; ++i) out[i] = {logits[i], i};
  std::make_heap(out, out + count);
  for (int start = count; start < size; start += kRun) {
    const int end = std::min(size, start + kRun);
    int better = 0;
    for (int i = start; i < end; ++i) better |= logits[i] > out[0].logit;
    for (int i = start; better && i < end; ++i) {
      if (logits[i] <= out[0].logit) continue;
      std::pop_heap(out, out + count);
      out[count - 1] = {logits[i], i};
      std::push_heap(out, out + count);
    }
  }
  std::sort_heap(out, out + count);
}

double mass(const float* logits, int size, float top) {
  double sum = 0;
  for (int i = 0; i < size; ++i) sum += std::exp(logits[i] - top);
  return sum;
}

// `window` is scratch memory for as many tokens as the penalties look back over.
void penalise(const Settings& settings, const int32_t* history, int length, int32_t* window, float* logits) {
  if (settings.repeat_penalty == 1 && settings.presence_penalty == 0 && settings.frequency_penalty == 0) return;
  const int size = settings.repeat_last_n < 0 ? length : std::min(length, settings.repeat_last_n);
  std::sort(window, std::copy(history + length - size, history + length, window));
  for (int32_t *run = window, *end; run < window + size; run = end) {
    end = std::upper_bound(run, window + size, *run);
    float& logit = logits[*run];
    logit = logit > 0 ? logit / settings.repeat_penalty : logit * settings.repeat_penalty;
    logit -= settings.presence_penalty + float(end - run) * settings.frequency_penalty;
  }
}

int32_t draw(const Settings& settings, int position, const float* logits, int size, Candidate* candidates) {
  const bool has_top_k = settings.top_k > 0 && settings.top_k < size, greedy = settings.temperature == 0;
  int count = has_top_k && !greedy ? settings.top_k : 1;
  select_best(logits, size, count, candidates);
  const float top = candidates[0].logit, least = std::log(settings.min_p);
  if (!std::isfinite(top)) return -1;
  if (greedy) return candidates[0].token;

  double total = 0;
  if (has_top_k) {
    for (int i = 0; i < count; ++i) total += std::exp(candidates[i].logit - top);
  } else {
    // Tokens under the second bound have too little mass, all together, to reach into the top-p set.
    if (settings.top_p < 1) total = mass(logits, size, top);
    const float bound = std::max(least, std::log((1 - settings.top_p) / size));
    count = 0;
    for (int i = 0; i < size; ++i) {
      if (logits[i] - top >= bound) candidates[count++] = {logits[i], i};
    }
    if (settings.top_p < 1) std::sort(candidates, candidates + count);
  }

  Candidate winner{-INFINITY, -1};
  double before = 0;
  for (int i = 0; i < count; ++i) {
    const float logit = candidates[i].logit - top;
    if (logit < least) break;
    const Candidate noisy{logit / settings.temperature + gumbel_noise(settings, position, candidates[i].token),
                          candidates[i].token};
    winner = std::min(winner, noisy);
    if (settings.top_p < 1 && (before += std::exp(logit)) >= settings.top_p * total) break;
  }
  return winner.token;
}

void sample_row(const SampleJob& job, int row, uint8_t* memory) {
  const int size = job.vocabulary;
  const auto [slot, position] = job.draws[row];
  const Settings& settings = job.settings[slot];
  const float *raw = job.logits + size_t(row) * size, *biases = job.biases + size_t(slot) * size;
  int32_t *history = job.history + size_t(slot) * job.context, *tokens = job.tokens + row * (1 + job.alternatives);
  auto* candidates = reinterpret_cast<Candidate*>(memory);
  auto* logits = reinterpret_cast<float*>(candidates + size);

  int broken = 0;
  for (int i = 0; i < size; ++i) {
    broken |= !(std::fabs(raw[i]) < INFINITY);
    logits[i] = raw[i] + biases[i];
  }
  penalise(settings, history, position, reinterpret_cast<int32_t*>(logits + size), logits);
  tokens[0] = broken ? -1 : draw(settings, position, logits, size, candidates);
  if (tokens[0] < 0) return;
  if (position < job.context) history[position] = tokens[0];

  if (settings.logprobs < 0) return;
  const int count = std::min(settings.logprobs, job.alternatives);
  select_best(raw, size, std::max(count, 1), candidates);
  const float top = candidates[0].logit, log_mass = std::log(mass(raw, size, top));
  for (int i = 0; i < count; ++i) tokens[1 + i] = candidates[i].token;
  for (int i = 0; i <= count; ++i) job.logprobs[row * (1 + job.alternatives) + i] = raw[tokens[i]] - top - log_mass;
}

}  // namespace

void sample_rows(const SampleJob& job) {
  int rows = 0;
  while (rows < job.rows && job.draws[rows].slot >= 0) ++rows;
  const int threads = std::min(job.threads, rows);
  const size_t each = (sizeof(Candidate) + sizeof(float)) * job.vocabulary + sizeof(int32_t) * job.context;
  uint8_t* memory = scratch(threads * each);
  parallel(threads, rows, [&](int row, int thread) { sample_row(job, row, memory + thread * each); });
}

}  // namespace jinfer
