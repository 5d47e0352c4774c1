// Attention that reads only the chosen groups.
//
// Each token has a list of its own, so a register tile is some heads of one token. The list is cut into segments of a
// fixed length, each with a softmax of its own, and they are merged in order, whichever threads took them.
#pragma once

#include "../attention/dense.h"
#include "jobs.h"
#include "tokens.h"

namespace jinfer {
namespace {

class SparseAttention {
 public:
  explicit SparseAttention(const SparseJob& sparse)
      : sparse_(sparse),
        job_(sparse.attention),
        size_(job_.head_size),
        sharing_(max(1, job_.heads / job_.kv_heads)),
        tiles_(ceil_div(sharing_, kTileHeads)),
        tile_heads_(ceil_div(sharing_, 2 * tiles_) * 2),
        partial_(Partial::floats(size_)),
        segment_floats_(size_t(tiles_) * tile_heads_ * partial_),
        query_floats_((partial_ - Partial::kHead) * kTileHeads),
        thread_floats_(kListed * kScoreWidth + tiles_ * query_floats_ + 2 * segment_floats_),
        keys_(job_.keys, size_, tile_heads_),
        values_(job_.values, size_, tile_heads_) {}

  void run() {
    int tokens = 0;
    for (int s = 0; s < job_.span_count; ++s) {
      const Span span = job_.spans[s];
      tokens += span.count;
      if (span.count) segments_ = max(segments_, ceil_div(longest_list(span.position + span.count), kListed));
    }
    // Where the tokens give the threads too little to share, so do their segments.
    const int lists = tokens * job_.kv_heads;
    const int shares = job_.threads > 1 && lists ? min(segments_, ceil_div(4 * job_.threads, lists)) : 1;
    const size_t shared_floats = shares > 1 ? lists * segments_ * segment_floats_ : 0;
    memory_ = reinterpret_cast<float*>(scratch((job_.threads * thread_floats_ + shared_floats) * sizeof(float)));

    const Pages<false> keys(job_.keys, size_), values(job_.values, size_);
    parallel(job_.threads, job_.kv_heads, [&](int head, int thread) {
      store_new(job_, keys, values, head, memory_of(thread));
    });
    if (!job_.out) return;
    parallel(job_.threads, lists * shares, [&](int task, int thread) {
      const List list = list_of(task / shares, tokens);
      const int share = task % shares;
      const int first = list.segments() * share / shares;
      const int end = list.segments() * (share + 1) / shares;
      if (first < end) attend(list, first, end, shares > 1 ? shared(task / shares) : nullptr, memory_of(thread));
    });
    if (shares == 1) return;
    parallel(job_.threads, lists, [&](int index, int) {
      const List list = list_of(index, tokens);
      for (int i = 1; i < list.segments(); ++i) merge(shared(index), shared(index) + i * segment_floats_);
      finish(list, shared(index));
    });
  }

 private:
  static constexpr int kListed = 4 * kRunTokens;  // tokens of a segment

  // What one token reads of one KV head: so many groups that were `taken`, then from `open` on, `count` tokens in all.
  struct List {
    int span, token, kv_head, taken, open, count;

    int segments() const { return ceil_div(count, kListed); }
  };

  int longest_list(int tokens) const { return min(tokens, (sparse_.most + 1) * sparse_.group - 1); }

  // Neighbours are the same head of consecutive tokens, which choose much the same groups.
  List list_of(int index, int tokens) const {
    int s = 0;
    int i = index % tokens;
    while (i >= job_.spans[s].count) i -= job_.spans[s++].count;
    const int seen = job_.spans[s].position + i + 1;
    const int group = sparse_.group;
    const int taken = min(seen / group, sparse_.most);
    return {s, job_.spans[s].row + i, index / tokens, taken, seen / group, taken * group + seen % group};
  }

  float* memory_of(int thread) const { return memory_ + thread * thread_floats_; }
  float* shared(int list) const { return memory_of(job_.threads) + list * segments_ * segment_floats_; }

  // Finds `count` tokens of the list from the start of a group on. Past its end, they are its last one.
  void locate(List list, int first, int count, size_t* offsets) const {
    const int32_t* chosen = sparse_.chosen + size_t(list.token) * sparse_.most;
    const int shift = __builtin_ctz(sparse_.group);
    const int real = min(count, list.count - first);
    const int mask = sparse_.group - 1;
    size_t offset = 0;
    for (int i = 0; i < real; offsets[i++] = offset++) {
      if (i & mask) continue;  // a group's tokens are neighbours in one page
      const int rank = (first + i) >> shift;
      const int position = (rank < list.taken ? chosen[rank] : list.open) << shift;
      offset = head_page(job_, list.span, list.kv_head, position) * kPageTokens + position % kPageTokens;
    }
    for (int i = real; i < count; ++i) offsets[i] = offset - 1;
  }

  // Without room for each segment's result in `apart`, the segments must be all of the list.
  void attend(List list, int first_segment, int end_segment, float* apart, float* memory) const {
    float* scores = memory;
    float* queries = scores + kListed * kScoreWidth;
    float* totals = queries + tiles_ * query_floats_;
    float* parts = totals + segment_floats_;
    memset(queries, 0, (tiles_ * query_floats_ + partial_) * sizeof(float));
    for (int h = 0; h < sharing_; ++h) {
      read_query(job_, list.token, list.kv_head * sharing_ + h, totals);
      float* query = queries + h / tile_heads_ * query_floats_ + h % tile_heads_ * kLanes;
      for (int i = 0; i < size_; i += kLanes) store(query + i * kTileHeads, load<F32>(totals + i));
    }
    for (int segment = first_segment; segment < end_segment; ++segment) {
      float* out = apart ? apart + segment * segment_floats_ : segment ? parts : totals;
      attend_segment(list, segment * kListed, queries, scores, out);
      if (out == parts) merge(totals, parts);
    }
    if (!apart) finish(list, totals);
  }

  void attend_segment(List list, int first, float* queries, float* scores, float* out) const {
    // All that is read, in its order, so that each run can fetch the next: keys, values, and the next segment's keys.
    const int count = min(kListed, list.count - first);
    const int even = ceil_div(count, 2) * 2;
    size_t offsets[kListed + kTokensAhead];
    Page stream[2 * kListed + kTokensAhead];
    locate(list, first, even + kTokensAhead, offsets);
    for (int i = 0; i < even; ++i) {
      stream[i] = keys_[offsets[i]];
      stream[even + i] = values_[offsets[i]];
    }
    for (int i = even; i < even + kTokensAhead; ++i) stream[even + i] = keys_[offsets[i]];

    for (int tile = 0; tile < tiles_; ++tile, queries += query_floats_, out += tile_heads_ * partial_) {
      for (int i = 0; i < even; i += kRunTokens) {
        keys_.score({stream + i, min(kRunTokens, even - i), size_, scores + i * kScoreWidth, queries});
      }
      soften(scores, count, out);
      for (int i = 0; i < count; i += kRunTokens) {
        values_.weigh({stream + even + i, min(kRunTokens, count - i), size_, scores + i * kScoreWidth,
                       Partial{out}.values(), partial_, i > 0});
      }
    }
  }

  // Turns a tile's scores into weights.
  void soften(float* scores, int count, float* out) const {
    for (int first = 0; first < tile_heads_; first += kLanes, scores += kLanes) {
      F32 tops = splat(-__builtin_inff());
      F32 masses = {};
      for (int i = 0; i < count; ++i) tops = max(tops, load<F32>(scores + i * kScoreWidth));
      for (int i = 0; i < count; ++i) {
        const F32 weights = exp(load<F32>(scores + i * kScoreWidth) - tops);
        store(scores + i * kScoreWidth, weights);
        masses += weights;
      }
      for (int h = 0; h < min(kLanes, tile_heads_ - first); ++h) {
        const Partial partial{out + (first + h) * partial_};
        partial.top() = tops[h];
        partial.mass() = masses[h];
      }
    }
  }

  void merge(float* totals, float* next) const {
    for (int h = 0; h < sharing_; ++h) Partial{totals + h * partial_}.merge({next + h * partial_}, false, size_);
  }

  void finish(List list, float* totals) const {
    for (int h = 0; h < sharing_; ++h) {
      const Partial total{totals + h * partial_};
      write_output(job_, list.token, list.kv_head * sharing_ + h, total.values(), total.mass());
    }
  }

  const SparseJob& sparse_;
  const AttentionJob& job_;
  const int size_, sharing_, tiles_, tile_heads_, partial_;  // `sharing_` heads read one KV head
  const size_t segment_floats_, query_floats_, thread_floats_;
  const Tokens keys_, values_;
  int segments_ = 1;  // of the longest list
  float* memory_ = nullptr;
};

void sparse_attention(const SparseJob& job) { SparseAttention(job).run(); }

}  // namespace
}  // namespace jinfer
