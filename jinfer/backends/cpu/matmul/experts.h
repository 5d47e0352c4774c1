// Routing and the mixture of experts. Tokens are sorted by expert, so each chosen expert is read once and no other.
#pragma once

#include "linear.h"

namespace jinfer {
namespace {

// One of a token's experts. `place` is the row of this pair in the sorted order.
struct Choice {
  int expert, place;
  float weight;
};

// The largest logits, the lower expert first on ties, weighted by their softmax.
inline void route(const float* logits, int experts, int used, Choice* choices) {
  for (int expert = 0; expert < experts; ++expert) {
    int at = min(expert, used);
    for (; at > 0 && logits[expert] > logits[choices[at - 1].expert]; --at) {
      if (at < used) choices[at] = choices[at - 1];
    }
    if (at < used) choices[at].expert = expert;
  }
  float mass = 0;
  for (int i = 0; i < used; ++i)
    mass += choices[i].weight = __builtin_expf(logits[choices[i].expert] - logits[choices[0].expert]);
  for (int i = 0; i < used; ++i) choices[i].weight /= mass;
}

class MoE {
 public:
  explicit MoE(const ExpertsJob& job)
      : job_(job),
        gate_(job.gate.first),
        up_(job.up.first),
        down_(job.down.first),
        pairs_(size_t(job.tokens) * job.used),
        width_(job.down.first.rows),
        hidden_width_(job.up.first.rows),
        thread_bytes_(max(max(gate_.scratch_bytes(), up_.scratch_bytes()), down_.scratch_bytes())) {}

  void run() {
    lay_out(scratch(lay_out(nullptr)));
    parallel(job_.threads, job_.tokens, [&](int token, int) {
      route(job_.router + size_t(token) * job_.experts, job_.experts, job_.used, choices_of(token));
    });
    const int active = sort();
    parallel(job_.threads, job_.tokens, [&](int token, int thread) {
      const float* x = stage(job_.x + token * width_, width_, job_.norm, memory_of(thread));
      scatter(gate_, x, choices_of(token), gate_inputs_);
      scatter(up_, x, choices_of(token), up_inputs_);
    });
    parallel(job_.threads, active * up_.tasks, [&](int task, int thread) {
      multiply(gate_, job_.gate, task, gate_inputs_, hidden_, false, thread);
      multiply(up_, job_.up, task, up_inputs_, hidden_, true, thread);
    });
    parallel(job_.threads, pairs_, [&](int place, int thread) {
      const float* x = stage(hidden_ + place * hidden_width_, hidden_width_, Norm{}, memory_of(thread));
      down_.format->prepare(x, down_.groups, down_inputs_ + down_.input_bytes(place));
    });
    parallel(job_.threads, active * down_.tasks, [&](int task, int thread) {
      multiply(down_, job_.down, task, down_inputs_, results_, false, thread);
    });
    parallel(job_.threads, job_.tokens, [&](int token, int) { combine(token); });
  }

 private:
  // Points the arrays into `memory`, and gives the bytes that they take.
  size_t lay_out(uint8_t* memory) {
    size_t used = 0;
    const auto take = [&](auto*& array, size_t count) {
      if (memory) array = reinterpret_cast<decltype(+array)>(memory + used);
      used += whole_lines(count * sizeof *array);
    };
    take(memory_, job_.threads * thread_bytes_);
    take(choices_, pairs_), take(starts_, job_.experts + 1), take(active_, job_.experts);
    take(gate_inputs_, gate_.input_bytes(pairs_)), take(up_inputs_, up_.input_bytes(pairs_));
    take(hidden_, pairs_ * hidden_width_), take(down_inputs_, down_.input_bytes(pairs_)),
        take(results_, pairs_ * width_);
    return used;
  }

  uint8_t* memory_of(int thread) const { return memory_ + thread * thread_bytes_; }
  Choice* choices_of(size_t token) const { return choices_ + token * job_.used; }

  // Gives each choice its place, and counts the experts in use.
  int sort() const {
    memset(starts_, 0, (job_.experts + 1) * sizeof(int));
    for (size_t i = 0; i < pairs_; ++i) choices_[i].place = starts_[choices_[i].expert + 1]++;
    int active = 0;
    for (int expert = 0; expert < job_.experts; ++expert) {
      if (starts_[expert + 1]) active_[active++] = expert;
      starts_[expert + 1] += starts_[expert];
    }
    for (size_t i = 0; i < pairs_; ++i) choices_[i].place += starts_[choices_[i].expert];
    return active;
  }

  void scatter(const Multiplier& m, const float* x, const Choice* choices, uint8_t* inputs) const {
    uint8_t* first = inputs + m.input_bytes(choices[0].place);
    m.format->prepare(x, m.groups, first);
    for (int i = 1; i < job_.used; ++i) memcpy(inputs + m.input_bytes(choices[i].place), first, m.input_bytes(1));
  }

  void multiply(const Multiplier& m, const ExpertWeights& stack, int task, const uint8_t* inputs, float* out,
                bool gates, int thread) const {
    const size_t expert = active_[task / m.tasks];
    const size_t start = starts_[expert];
    Matrix matrix = stack.first;
    matrix.data += (stack.first_row + expert * stack.row_step) * m.format->row_bytes(matrix.columns);
    const Product product{matrix,
                          int(starts_[expert + 1] - start),
                          inputs + m.input_bytes(start),
                          out + start * matrix.rows,
                          nullptr,
                          nullptr,
                          gates};
    m.format->multiply(product, task % m.tasks * kTaskRows, memory_of(thread));
  }

  void combine(size_t token) const {
    const float* shared = job_.shared + token * width_;
    const float share = 1 / (1 + __builtin_expf(-job_.shared_logit[token]));
    float* __restrict out = job_.out + token * width_;
    for (size_t i = 0; i < width_; ++i) out[i] = share * shared[i];
    for (const Choice* choice = choices_of(token); choice < choices_of(token + 1); ++choice) {
      const float* result = results_ + choice->place * width_;
      const float weight = choice->weight;
      for (size_t i = 0; i < width_; ++i) out[i] += weight * result[i];
    }
    if (!job_.adds_input) return;
    for (size_t i = 0; i < width_; ++i) out[i] += job_.x[token * width_ + i];
  }

  const ExpertsJob& job_;
  const Multiplier gate_, up_, down_;
  const size_t pairs_, width_, hidden_width_, thread_bytes_;
  uint8_t *memory_, *gate_inputs_, *up_inputs_, *down_inputs_;
  Choice* choices_;
  int *starts_, *active_;
  float *hidden_, *results_;
};

void experts(const ExpertsJob& job) { MoE(job).run(); }

}  // namespace
}  // namespace jinfer
