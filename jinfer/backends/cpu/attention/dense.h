// Attention over the paged KV cache, with the heads' norms, RoPE and the store of new keys and values.
//
// A query is a row: one head of one token. It meets the context in segments that start at fixed positions, each with
// a softmax of its own, and the segments are merged in order. So its result does not depend on how the prompt was
// cut, nor on whether one thread took all of its segments or several shared them.
#pragma once

#include "heads.h"
#include "../threads.h"

namespace jinfer {
namespace {

constexpr int kSegment = 512;
constexpr int kScoreStride = kSegment + 16;  // padded, so that rows fall in different cache sets
constexpr int kBlockRows = 6 * kTileRows;                    // rows that share a segment while it is in the cache

// An unfinished softmax: its largest score, the sum of its weights, then the weighted sum of the values.
struct Partial {
  static constexpr int kHead = 16;
  float* data;

  static int floats(int head_size) { return kHead + ceil_div(head_size, 16) * 16; }
  float& top() const { return data[0]; }
  float& mass() const { return data[1]; }
  float* values() const { return data + kHead; }

  // Merges the partial result of the next segment into that of all before it, of which the `first` has none.
  void merge(Partial next, bool first, int head_size) const {
    if (first) return void(memcpy(data, next.data, floats(head_size) * sizeof(float)));
    const float new_top = max(top(), next.top());
    const F32 own = exp(splat(top() - new_top));
    const F32 other = exp(splat(next.top() - new_top));
    top() = new_top;
    mass() = mass() * own[0] + next.mass() * other[0];
    for (int i = 0; i < head_size; i += kLanes) {
      store(values() + i, fma(load<F32>(values() + i), own, load<F32>(next.values() + i) * other));
    }
  }
};

// Turns the scores from `hidden` up to `seen` into weights, and the rest of the first `count` into zeros.
inline void soften(float* scores, int hidden, int seen, int count, Partial out) {
  const float never = -__builtin_inff();
  for (int i = 0; i < hidden; ++i) scores[i] = never;
  const int whole = ceil_div(seen, kLanes) * kLanes;
  if (seen % kLanes) {
    float* last = scores + whole - kLanes;
    store(last, lane_numbers() < seen % kLanes ? load<F32>(last) : splat(never));
  }
  F32 tops = splat(never);
  F32 mass = {};
  for (int i = 0; i < whole; i += kLanes) tops = max(tops, load<F32>(scores + i));
  const float top = max_lanes<float>(tops);
  for (int i = 0; i < whole; i += kLanes) {
    const F32 weights = exp(load<F32>(scores + i) - top);
    store(scores + i, weights);
    mass += weights;
  }
  for (int i = whole; i < count; i += kLanes) store(scores + i, F32{});
  out.top() = top;
  out.mass() = sum_lanes<float>(mass);
}

class Attention {
 public:
  explicit Attention(const AttentionJob& job)
      : job_(job),
        size_(job.head_size),
        group_(job.heads / job.kv_heads),
        partial_(Partial::floats(size_)),
        thread_floats_(kTileRows * (kScoreStride + partial_) + 2 * kBlockRows * partial_),
        keys_(job.keys, size_),
        values_(job.values, size_) {}

  void run() {
    size_t shared_floats = 0;
    int tasks = 0;
    for (int s = 0; s < job_.span_count; ++s) {
      tasks += tasks_of(s);
      shared_floats += shared_floats_of(s);
    }
    memory_ = reinterpret_cast<float*>(scratch((job_.threads * thread_floats_ + shared_floats) * sizeof(float)));

    parallel(job_.threads, job_.kv_heads, [&](int head, int thread) {
      store_new(job_, keys_, values_, head, memory_of(thread));
    });
    if (!job_.out) return;
    parallel(job_.threads, tasks, [&](int task, int thread) {
      int s = 0;
      while (task >= tasks_of(s)) task -= tasks_of(s++);
      const int per_head = tasks_of(s) / job_.kv_heads;
      const int head = task / per_head;
      const int index = task % per_head;
      const int first = first_segment(s);
      if (is_split(s)) return attend({s, head, 0, rows_of(s)}, first + index, first + index + 1, memory_of(thread));
      const Rows block{s, head, index * kBlockRows, min(kBlockRows, rows_of(s) - index * kBlockRows)};
      attend(block, hidden_from(block, 0) / kSegment, first + segments_of(s), memory_of(thread));
    });
    if (shared_floats) {
      parallel(job_.threads, job_.span_count * job_.kv_heads, [&](int task, int) {
        if (is_split(task / job_.kv_heads)) merge_shared(task / job_.kv_heads, task % job_.kv_heads);
      });
    }
  }

 private:
  // Some rows of one span that read the same KV head. A span's rows run through the group's heads, token by token.
  struct Rows {
    int span, kv_head, first, count;
  };

  int rows_of(int s) const { return job_.spans[s].count * group_; }
  int end_of(int s) const { return job_.spans[s].position + job_.spans[s].count; }
  int first_segment(int s) const { return hidden_from({s, 0, 0, 1}, 0) / kSegment; }
  int segments_of(int s) const { return ceil_div(end_of(s), kSegment) - first_segment(s); }

  // Where a span's rows give the threads too little to share, its segments become tasks of their own.
  bool is_split(int s) const {
    return rows_of(s) > 0 && rows_of(s) <= kBlockRows && segments_of(s) > 1 && job_.kv_heads < 8 * (job_.threads - 1);
  }
  int tasks_of(int s) const {
    return job_.kv_heads * (is_split(s) ? segments_of(s) : ceil_div(rows_of(s), kBlockRows));
  }
  size_t shared_floats_of(int s) const { return is_split(s) ? size_t(tasks_of(s)) * rows_of(s) * partial_ : 0; }

  float* memory_of(int thread) const { return memory_ + thread * thread_floats_; }

  // The partial results of a split span's rows for one segment.
  float* shared(int span, int kv_head, int segment) const {
    float* at = memory_of(job_.threads);
    for (int s = 0; s < span; ++s) at += shared_floats_of(s);
    return at + (size_t(kv_head) * segments_of(span) + segment - first_segment(span)) * rows_of(span) * partial_;
  }

  int token_of(Rows rows, int r) const { return job_.spans[rows.span].row + (rows.first + r) / group_; }
  int position_of(Rows rows, int r) const { return job_.spans[rows.span].position + (rows.first + r) / group_; }

  // A row sees the positions from the first of these up to the second. Neither falls from one row to the next.
  int hidden_from(Rows rows, int r) const { return job_.window ? max(0, position_of(rows, r) + 1 - job_.window) : 0; }
  int seen_by(Rows rows, int r) const { return job_.causal ? position_of(rows, r) + 1 : end_of(rows.span); }

  int head_of(Rows rows, int r) const { return rows.kv_head * group_ + (rows.first + r) % group_; }

  void attend(Rows rows, int first_segment, int end_segment, float* memory) const {
    float* scores = memory;
    float* parts = scores + kTileRows * kScoreStride;
    float* queries = parts + kTileRows * partial_;
    float* totals = queries + kBlockRows * partial_;
    for (int r = 0; r < rows.count; ++r) read_query(job_, token_of(rows, r), head_of(rows, r), queries + r * partial_);
    const bool split = is_split(rows.span);
    for (int segment = first_segment; segment < end_segment; ++segment) {
      int r = 0;
      int end = rows.count;
      while (r < end && seen_by(rows, r) <= segment * kSegment) ++r;
      while (r < end && hidden_from(rows, end - 1) >= (segment + 1) * kSegment) --end;
      for (; r < end; r += kTileRows) {
        const Rows tile{rows.span, rows.kv_head, rows.first + r, min(kTileRows, end - r)};
        float* out = split ? shared(rows.span, rows.kv_head, segment) + r * partial_ : parts;
        attend_segment(tile, segment, queries + r * partial_, scores, out);
        for (int i = 0; i < tile.count && !split; ++i) {
          const bool first = hidden_from(tile, i) >= segment * kSegment;
          Partial{totals + (r + i) * partial_}.merge({parts + i * partial_}, first, size_);
        }
      }
    }
    for (int r = 0; r < rows.count && !split; ++r) finish(rows, r, {totals + r * partial_});
  }

  // The partial results of one register tile of rows, each of which sees some of the segment.
  void attend_segment(Rows tile, int segment, const float* queries, float* scores, float* out) const {
    const int start = max(segment * kSegment, hidden_from(tile, 0) / kPageTokens * kPageTokens);
    const int count = min((segment + 1) * kSegment, seen_by(tile, tile.count - 1)) - start;
    const auto at = [&](const auto& side, int i) { return side[head_page(job_, tile.span, tile.kv_head, start + i)]; };
    for (int i = 0; i < count; i += kPageTokens) {
      const Page next = i + kPageTokens < count ? at(keys_, i + kPageTokens) : at(values_, 0);
      keys_.multiply[tile.count](
          {queries, partial_, at(keys_, i), next, size_, kPageTokens, scores + i, kScoreStride, false});
    }
    for (int r = 0; r < tile.count; ++r) {
      const int hidden = hidden_from(tile, r) - start;
      const int seen = min(count, seen_by(tile, r) - start);
      soften(scores + r * kScoreStride, hidden, seen, count, {out + r * partial_});
    }
    for (int i = 0; i < count; i += kPageTokens) {
      const Page next = at(values_, i + kPageTokens < count ? i + kPageTokens : i);
      values_.multiply[tile.count]({scores + i, kScoreStride, at(values_, i), next, min(kPageTokens, count - i), size_,
                                    Partial{out}.values(), partial_, i > 0});
    }
  }

  void merge_shared(int span, int kv_head) const {
    const Rows rows{span, kv_head, 0, rows_of(span)};
    for (int r = 0; r < rows.count; ++r) {
      const int first = hidden_from(rows, r) / kSegment;
      const Partial total{shared(span, kv_head, first) + r * partial_};
      for (int segment = first + 1; segment * kSegment < seen_by(rows, r); ++segment) {
        total.merge({total.data + size_t(segment - first) * rows.count * partial_}, false, size_);
      }
      finish(rows, r, total);
    }
  }

  void finish(Rows rows, int r, Partial total) const {
    write_output(job_, token_of(rows, r), head_of(rows, r), total.values(), total.mass());
  }

  const AttentionJob& job_;
  const int size_, group_, partial_;
  const size_t thread_floats_;
  const Pages<true> keys_;
  const Pages<false> values_;
  float* memory_ = nullptr;
};

void attention(const AttentionJob& job) { Attention(job).run(); }

}  // namespace
}  // namespace jinfer
