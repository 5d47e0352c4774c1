// The indexer: a key for each group of tokens, each token's scores for those, and its choice.
//
// One group goes to a lane, and a score is summed in the order of the dimensions and then of the heads, so it does not
// depend on the tokens that share its tile.
#pragma once

#include "../attention/heads.h"
#include "../threads.h"
#include "best.h"
#include "jobs.h"

namespace jinfer {
namespace {

template <class As>
class Indexer {
  using Element = typename As::Element;

 public:
  explicit Indexer(const IndexerJob& job)
      : job_(job),
        size_(job.size),
        page_groups_(kPageTokens / job.group),
        row_floats_(whole_lines(size_ * sizeof(float)) / sizeof(float)),
        query_rows_(ceil_div(kRoundTokens * job.heads, kRows) * kRows),
        thread_floats_(row_floats_ * kPanel + query_rows_ * kPanel) {}

  void run() {
    for (int s = 0; s < job_.span_count; ++s) {
      const Span span = job_.spans[s];
      if (span.count) stride_ = max<size_t>(stride_, complete(s, span.count - 1) / kPanel * kPanel + kPanel);
    }
    const size_t query_floats = size_t(query_rows_) * row_floats_;
    const size_t floats = job_.threads * thread_floats_ + query_floats + kRoundTokens * stride_;
    memory_ = reinterpret_cast<float*>(scratch(floats * sizeof(float)));
    queries_ = memory_of(job_.threads);
    scores_ = queries_ + query_floats;

    for (int s = 0; s < job_.span_count; ++s) {
      const int count = job_.spans[s].count;
      for (int i = 0; i < count; ++i) record(s, i);
      if (!job_.chosen) continue;
      int i = 0;
      for (; i < count && complete(s, i) <= job_.most; ++i) {
        for (int group = 0, end = complete(s, i); group < end; ++group) chosen_of(s, i)[group] = group;
      }
      for (; i < count; i += kRoundTokens) choose({s, i, min(kRoundTokens, count - i)});
    }
  }

 private:
  static constexpr int kRows = kAccumulators / 2;  // of a register tile; a row is one head of one token
  static constexpr int kPanel = 32;                // groups, whose keys are brought side by side
  static constexpr int kTaskGroups = 16 * kPanel;
  static constexpr int kRoundTokens = 48;  // whose scores are held at once

  struct Round {
    int span, first, count;
  };

  int complete(int s, int i) const { return (job_.spans[s].position + i + 1) / job_.group; }
  int32_t* chosen_of(int s, int i) const { return job_.chosen + size_t(job_.spans[s].row + i) * job_.most; }
  size_t page_of(size_t s, int index) const { return job_.pages[s * job_.pages_per_span + index]; }
  Element* keys_of(size_t page) const { return static_cast<Element*>(job_.keys) + page * size_ * page_groups_; }
  const float* angles_of(size_t token) const { return job_.rotation + token * 2 * job_.pairs; }
  float* memory_of(int thread) const { return memory_ + thread * thread_floats_; }

  static void narrow(const float* x, int count, Element* to, int step) {
    for (int i = 0; i < count; i += kLanes) {
      Element converted[kLanes];
      As::write(converted, load_some<F32>(x + i, count - i));
      for (int j = 0; j < min(kLanes, count - i); ++j) to[(i + j) * step] = converted[j];
    }
  }

  static F32 widen(const Element* from, int count) {
    Element padded[kLanes] = {};
    return As::read(count >= kLanes ? from : memcpy(padded, from, count * sizeof(Element)));
  }

  // A group's key is always made from the stored parts, so their rounding does not depend on how the prompt was cut.
  void record(int s, int i) const {
    const size_t token = job_.spans[s].row + i;
    const int position = job_.spans[s].position + i;
    const int slot = position % kPageTokens;
    const int within = slot % job_.group;
    const int last = job_.group - 1;
    const int angle_count = 2 * job_.pairs;
    const size_t page = page_of(s, position / kPageTokens);
    Element* parts = static_cast<Element*>(job_.parts) + (page * kPageTokens + slot - within) * size_;
    const float* raw = job_.k + token * size_;
    if (within == 0) narrow(angles_of(token), angle_count, parts + last * size_, 1);
    if (within < last) return narrow(raw, size_, parts + within * size_, 1);

    float* mean = memory_;
    float* key = mean + row_floats_;
    float* angles = key + row_floats_;
    for (int d = 0; d < size_; d += kLanes) {
      F32 sum = {};
      for (int j = 0; j < last; ++j) sum += widen(parts + j * size_ + d, size_ - d);
      store(mean + d, (sum + load_some<F32>(raw + d, size_ - d)) / float(job_.group));
    }
    for (int d = 0; d < angle_count; d += kLanes) store(angles + d, widen(parts + last * size_ + d, angle_count - d));
    normalise(mean, size_, job_.k_norm, key);
    rotate(key, angles, job_.pairs, job_.interleaved);
    narrow(key, size_, keys_of(page) + slot / job_.group, page_groups_);
  }

  void choose(Round round) const {
    const int rows = round.count * job_.heads;
    const int groups = complete(round.span, round.first + round.count - 1);
    for (int r = 0; r < rows; ++r) {  // as [tiles, size, kRows]
      const size_t token = job_.spans[round.span].row + round.first + r / job_.heads;
      normalise(job_.q + (token * job_.heads + r % job_.heads) * size_, size_, job_.q_norm, memory_);
      rotate(memory_, angles_of(token), job_.pairs, job_.interleaved);
      for (int d = 0; d < size_; ++d) queries_[(r / kRows * size_ + d) * kRows + r % kRows] = memory_[d];
    }
    parallel(job_.threads, ceil_div(groups, kTaskGroups), [&](int task, int thread) {
      const int end = min(groups, (task + 1) * kTaskGroups);
      for (int first = task * kTaskGroups; first < end; first += kPanel) score(round, first, groups, memory_of(thread));
    });
    parallel(job_.threads, round.count, [&](int i, int) {
      int32_t* scores = reinterpret_cast<int32_t*>(scores_ + i * stride_);
      choose_best(scores, complete(round.span, round.first + i), job_.most, chosen_of(round.span, round.first + i));
    });
  }

  // The scores of the panel from group `first` on. Those of groups that a token has not completed may be anything.
  void score(Round round, int first, int groups, float* memory) const {
    const int rows = round.count * job_.heads;
    const int last_page = (groups - 1) / page_groups_;
    const Element* pages[4 * kPageTokens];  // of this panel and the next three
    for (int i = 0; i < 4 * job_.group; ++i) {
      pages[i] = keys_of(page_of(round.span, min(first / page_groups_ + i, last_page)));
    }
    for (int i = 3 * job_.group; i < 4 * job_.group; ++i) prefetch(pages[i]);  // for the TLB
    Element* panel = reinterpret_cast<Element*>(memory);
    float* products = memory + row_floats_ * kPanel;
    with_constant<6>(__builtin_ctz(page_groups_) + 1, [&](auto n) { gather<1 << (n.value - 1)>(pages, panel); });
    for (int r = 0; r < rows; r += kRows) {
      with_constant<kRows>(min(kRows, rows - r), [&](auto n) {
        multiply<n.value>(queries_ + r * size_, panel, pages + job_.group, products + r * kPanel);
      });
    }
    for (int i = 0; i < round.count; ++i) {
      for (int column = 0; column < kPanel; column += kLanes) {
        F32 sum = {};
        for (int h = 0; h < job_.heads; ++h) {
          sum += max(load<F32>(products + (i * job_.heads + h) * kPanel + column), F32{});  // which is 0 for a NaN
        }
        store(scores_ + i * stride_ + first + column, sum);
      }
    }
  }

  template <int kGroups>
  void gather(const Element* const* pages, Element* __restrict panel) const {
    for (int i = 0; i < kPanel / kGroups; ++i) {
      const Element* page = pages[i];
      for (size_t d = 0, size = size_; d < size; ++d) {
        memcpy(panel + d * kPanel + i * kGroups, page + d * kGroups, kGroups * sizeof(Element));
      }
    }
  }

  // products [kCount, kPanel] = queries' [size, kRows] * panel [size, kPanel]. The `next` pages are fetched meanwhile.
  template <int kCount>
  void multiply(const float* queries, const Element* panel, const Element* const* next, float* products) const {
#define EACH UNROLL for (int r = 0; r < kCount; ++r) UNROLL for (int c = 0; c < 2; ++c)
    const size_t size = size_;
    const size_t shift = __builtin_ctz(job_.group);
    const size_t mask = job_.group - 1;
    for (int column = 0; column < kPanel; column += 2 * kLanes) {
      F32 sums[kCount][2] = {};
      for (size_t d = 0; d < size; ++d) {
        const Element* ahead = next[d & mask] + (d >> shift) * kPanel;
        const Element* row = panel + d * kPanel + column;
        UNROLL for (size_t line = 0; line < kPanel; line += 64 / sizeof(Element)) prefetch(ahead + line);
        const F32 keys[] = {As::read(row), As::read(row + kLanes)};
        EACH sums[r][c] = fma(splat(queries[d * kRows + r]), keys[c], sums[r][c]);
      }
      EACH store(products + r * kPanel + column + c * kLanes, sums[r][c]);
    }
#undef EACH
  }

  const IndexerJob& job_;
  const int size_, page_groups_, row_floats_, query_rows_;
  const size_t thread_floats_;
  size_t stride_ = 0;  // between the scores of two tokens
  float* memory_ = nullptr;
  float* queries_ = nullptr;
  float* scores_ = nullptr;
};

void indexer(const IndexerJob& job) { job.halves ? Indexer<AsF16>(job).run() : Indexer<AsF32>(job).run(); }

}  // namespace
}  // namespace jinfer
