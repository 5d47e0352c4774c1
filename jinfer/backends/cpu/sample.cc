#include "sample.h"

#include <vector>

#include "candidates.h"
#include "threads.h"

namespace jinfer {
namespace {

constexpr int32_t kNotFinite = -1;
constexpr int32_t kNoneAllowed = -2;
constexpr float kMostDryPenalty = 1e30f;

uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

float uniform(const Settings& settings, uint32_t position, uint32_t token) {
  const uint32_t key = mix(mix(mix(settings.seed_low + 0x9e3779b9u) + settings.seed_high) + position);
  const uint32_t bits = mix(mix(key + token * 0x9e3779b9u) ^ mix(key + settings.seed_low));
  return ((bits >> 9) + 0.5f) * 0x1p-23f;
}

int words_for(int tokens) { return (tokens + 31) / 32; }
bool has(const uint32_t* bits, int token) { return bits[token / 32] >> token % 32 & 1; }

// What sampling one token needs of its sequence. `spare` has room for three numbers for each token of the history.
struct Context {
  const Settings& settings;
  const int32_t* history;
  int length, reach;
  const uint32_t* breakers;
  int32_t* spare;

  int window(int last_n) const { return last_n < 0 ? length : std::min(length, last_n); }
  int32_t back(int age) const { return history[length - 1 - age]; }
};

void penalise(const Context& context, float* logits) {
  const Settings& settings = context.settings;
  const int size = context.window(settings.repeat_last_n);
  int32_t* window = context.spare;
  std::sort(window, std::copy_n(context.history + context.length - size, size, window));
  for (int32_t *run = window, *end; run < window + size; run = end) {
    end = std::upper_bound(run, window + size, *run);
    float& logit = logits[*run];
    if (logit == -INFINITY) continue;
    logit = logit > 0 ? logit / settings.repeat_penalty : logit * settings.repeat_penalty;
    logit -= settings.presence_penalty + float(end - run) * settings.frequency_penalty;
    logit = std::clamp(logit, -FLT_MAX, FLT_MAX);
  }
}

// The Z algorithm, over the history read backwards: `runs[age]` tokens before that age equal the newest ones.
void dry(const Context& context, float* logits) {
  const Settings& settings = context.settings;
  const int size = context.window(settings.dry_penalty_last_n);
  int32_t* runs = context.spare;
  Candidate* repeats = reinterpret_cast<Candidate*>(runs + size);  // the "logit" is a run's length
  Candidate* end = repeats;
  for (int age = 1, start = 0, stop = 0; age < size; ++age) {
    int run = age < stop ? std::min(stop - age, runs[age - start]) : 0;
    while (age + run < size && context.back(run) == context.back(age + run)) ++run;
    if (age + run > stop) {
      start = age;
      stop = age + run;
    }
    runs[age] = run;
    run = std::min(run, context.reach);
    const int32_t next = context.back(age - 1);
    if (run >= settings.dry_allowed_length && !has(context.breakers, next)) *end++ = {float(run), next};
  }
  std::sort(repeats, end, [](const Candidate& a, const Candidate& b) {
    return a.token != b.token ? a.token < b.token : a < b;
  });
  for (const Candidate* each = repeats; each < end; ++each) {
    if (each > repeats && each[-1].token == each->token) continue;
    const float power = std::pow(settings.dry_base, each->logit - settings.dry_allowed_length);
    logits[each->token] -= std::min(settings.dry_multiplier * power, kMostDryPenalty);
  }
}

void apply(Sampler sampler, const Context& context, Candidates& candidates) {
  const Settings& s = context.settings;
  switch (sampler) {
    case kPenalties: return candidates.adjust([&](float* logits) { penalise(context, logits); });
    case kDry: return candidates.adjust([&](float* logits) { dry(context, logits); });
    case kTopNSigma: return candidates.top_n_sigma(s.top_n_sigma);
    case kTopK: return candidates.top_k(s.top_k);
    case kTypical: return candidates.typical(s.typical_p);
    case kTopP: return candidates.top_p(s.top_p);
    case kMinP: return candidates.min_p(s.min_p);
    case kXtc:
      if (uniform(s, context.length, -1) < s.xtc_probability) candidates.exclude_top(s.xtc_threshold);
      return;
    default: return candidates.temperature(s.temperature, s.dynatemp_range, s.dynatemp_exponent);
  }
}

// Runs the sampler chain, and samples one of the candidates that are left.
int32_t run_chain(const Context& context, Candidates candidates) {
  for (int i = 0; i < context.settings.chain_length; ++i) apply(context.settings.chain[i], context, candidates);
  const float top = candidates.top();
  Candidate winner{-INFINITY, INT32_MAX};
  for (const auto [logit, token] : candidates) {
    winner = std::min(winner, {logit - top - std::log(-std::log(uniform(context.settings, context.length, token))), token});
  }
  return winner.token;
}

void ban_masked(const uint32_t* mask, int size, float* logits) {
  for (int start = 0; start < size; start += 32) {
    if (mask[start / 32] == ~0u) continue;
    for (int i = start; i < std::min(size, start + 32); ++i) logits[i] = has(mask, i) ? logits[i] : -INFINITY;
  }
}

int32_t sample_row(const SampleJob& job, int row, uint8_t* memory) {
  const int size = job.vocabulary;
  const int words = words_for(size);
  const auto [slot, position, reach] = job.requests[row];
  const float* raw = job.logits + size_t(row) * size;
  const float* biases = job.biases + size_t(slot) * size;
  auto* list = reinterpret_cast<Candidate*>(memory);
  auto* logits = reinterpret_cast<float*>(list + size);

  int broken = 0;
  for (int i = 0; i < size; ++i) {
    broken |= !(std::fabs(raw[i]) < INFINITY);
    logits[i] = raw[i] + biases[i];
  }
  if (broken) return kNotFinite;
  ban_masked(job.masks + size_t(row) * words, size, logits);
  if (std::all_of(logits, logits + size, [](float logit) { return logit == -INFINITY; })) return kNoneAllowed;
  const Context context{job.settings[slot], job.history + size_t(slot) * job.context, position,
                  reach, job.breakers + size_t(slot) * words, reinterpret_cast<int32_t*>(logits + size)};
  return run_chain(context, Candidates(logits, size, context.settings.min_keep, list));
}

}  // namespace

void sample_rows(const SampleJob& job) {
  std::vector<int> rows;
  for (int row = 0; row < job.rows; ++row) {
    if (job.requests[row].slot >= 0) rows.push_back(row);
    else job.tokens[row] = -1;
  }
  const int threads = std::min<int>(job.threads, rows.size());
  const size_t each = (sizeof(Candidate) + sizeof(float)) * job.vocabulary + 3 * sizeof(int32_t) * job.context;
  uint8_t* memory = scratch(threads * each);
  parallel(threads, rows.size(), [&](int task, int thread) {
    job.tokens[rows[task]] = sample_row(job, rows[task], memory + thread * each);
  });
}

void logprob_rows(const LogprobJob& job) {
  const int size = job.vocabulary;
  const int columns = 1 + job.alternatives;
  auto* memory = reinterpret_cast<Candidate*>(scratch(sizeof(Candidate) * job.rows * columns));
  parallel(job.threads, job.rows, [&](int row, int) {
    const int32_t token = job.sampled[row];
    if (token < 0) return;
    const float* raw = job.logits + size_t(row) * size;
    Candidate* list = memory + row * columns;
    list[0] = {raw[token], token};
    select_best(raw, size, job.alternatives, list + 1);
    const float top = list[1].logit;
    const float log_mass = std::log(mass(raw, size, top));
    for (int i = 0; i < columns; ++i) {
      job.tokens[row * columns + i] = list[i].token;
      job.logprobs[row * columns + i] = list[i].logit - top - log_mass;
    }
  });
}

}  // namespace jinfer
