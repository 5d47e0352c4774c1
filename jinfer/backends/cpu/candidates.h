// The tokens that may still be sampled, and the samplers that narrow them down.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>

namespace jinfer {

struct Candidate {
  float logit;
  int32_t token;

  bool operator<(const Candidate& other) const {  // better first
    return logit != other.logit ? logit > other.logit : token < other.token;
  }
};

// Puts the best `count` tokens in order at the front of `out`.
inline void select_best(const float* logits, int size, int count, Candidate* out) {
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

inline double mass(const float* logits, int size, float top) {
  double sum = 0;
  for (int i = 0; i < size; ++i) sum += std::exp(logits[i] - top);
  return sum;
}

// They start as the whole vocabulary's logits, of which one at least is finite. The first sampler that drops some makes
// a list of the rest, so the usual sampling reads the vocabulary once and never sorts it.
class Candidates {
 public:
  Candidates(float* logits, int size, int min_keep, Candidate* list)
      : logits_(logits), size_(size), least_(std::clamp(min_keep, 1, size)), list_(list) {}

  Candidate* begin() { return list_all(), list_; }
  Candidate* end() { return list_all(), list_ + count_; }

  // `change` gets the logits by token.
  template <class Change>
  void adjust(const Change& change) {
    for (int i = 0; i < count_; ++i) logits_[list_[i].token] = list_[i].logit;
    change(logits_);
    for (int i = 0; i < count_; ++i) list_[i].logit = logits_[list_[i].token];
    sorted_ = false;
  }

  void top_k(int k) {
    if (count_) {
      sort();
      count_ = std::min(count_, k);
    } else if (k < size_) {
      select_best(logits_, size_, count_ = k, list_);
      while (list_[count_ - 1].logit == -INFINITY) --count_;
      sorted_ = true;
    }
  }

  void top_p(float p) {
    const float best = top();
    const double all = total(best);
    keep_from(best + std::log((1 - p) / size_), least_);  // the rest, all together, cannot reach into the set
    sort();
    double before = 0;
    int kept = 0;
    while (kept < count_ && (kept < least_ || before < p * all)) before += std::exp(list_[kept++].logit - best);
    count_ = kept;
  }

  void min_p(float p) { keep_from(top() + std::log(p), least_); }

  void top_n_sigma(float n) {
    double sum = 0;
    double squares = 0;
    for (const Candidate& each : *this) sum += each.logit;
    for (const Candidate& each : *this) squares += (each.logit - sum / count_) * (each.logit - sum / count_);
    keep_from(top() - n * std::sqrt(squares / count_), 1);
  }

  void typical(float p) {
    const double log_total = log_mass();
    const double usual = log_total - entropy();
    std::sort(begin(), end(), [&](const Candidate& a, const Candidate& b) {
      const double first = std::fabs(a.logit - usual);
      const double second = std::fabs(b.logit - usual);
      return first != second ? first < second : a < b;
    });
    double before = 0;
    int kept = 0;
    while (kept < count_ && (kept < least_ || before <= p)) before += std::exp(list_[kept++].logit - log_total);
    count_ = kept;
    sorted_ = false;
  }

  // Drops all but the least likely of the tokens that reach the threshold.
  void exclude_top(float threshold) {
    const double bound = log_mass() + std::log(threshold);
    const int dropped = std::count_if(begin(), end(), [&](const Candidate& each) { return each.logit >= bound; }) - 1;
    if (dropped < 1 || count_ - dropped < least_) return;
    std::partial_sort(begin(), begin() + dropped, end());
    list_ += dropped;
    count_ -= dropped;
    sorted_ = false;
  }

  void temperature(float value, float range, float exponent) {
    if (range > 0 && end() - begin() > 1) {
      const float low = std::max(0.f, value - range);
      const float doubt = std::min(1.0, entropy() / std::log(count_));  // past 1 by rounding, its power overflows
      value = low + (value + range - low) * std::pow(doubt, exponent);
    }
    if (value < 1e-6f) return top_k(1);  // GREEDY in logits_processors.py
    for (Candidate& each : *this) each.logit = std::clamp(each.logit / value, -FLT_MAX, FLT_MAX);
    sorted_ = false;
  }

  float top() const {
    Candidate best;
    if (count_) return std::min_element(list_, list_ + count_)->logit;
    select_best(logits_, size_, 1, &best);
    return best.logit;
  }

 private:
  void list_all() {
    if (!count_) list_from(-FLT_MAX);
  }

  void list_from(float bound) {
    for (int i = 0; i < size_; ++i) {
      if (logits_[i] >= bound) list_[count_++] = {logits_[i], i};
    }
  }

  void sort() {
    if (!sorted_) std::sort(begin(), end());
    sorted_ = true;
  }

  // Keeps the logits from `bound` up, or the best `least` if those are fewer.
  void keep_from(float bound, int least) {
    if (!count_ && least == 1) return list_from(std::max(bound, -FLT_MAX));
    const auto below = [&](const Candidate& each) { return each.logit < bound; };
    if (std::count_if(begin(), end(), below) > end() - begin() - least) return top_k(least);
    count_ = std::remove_if(begin(), end(), below) - list_;
  }

  double total(float best) const {
    double sum = 0;
    for (int i = 0; i < count_; ++i) sum += std::exp(list_[i].logit - best);
    return count_ ? sum : mass(logits_, size_, best);
  }

  double log_mass() const {
    const float best = top();
    return best + std::log(total(best));
  }

  double entropy() {
    const double log_total = log_mass();
    double sum = 0;
    for (const Candidate& each : *this) sum += std::exp(each.logit - log_total) * (log_total - each.logit);
    return sum;
  }

  float* logits_;
  const int size_, least_;
  Candidate* list_;
  int count_ = 0;  // until there is a list
  bool sorted_ = false;
};

}  // namespace jinfer
