// The handlers of sparse attention.
#pragma once

#include "../call.h"
#include "jobs.h"

namespace jinfer {
namespace {

// How the calls of both dense and sparse attention begin.
AttentionJob attention_job(Call& call) {
  call.skip_updated(4);
  const Buffer rotation = call.input(), spans = call.input(), pages = call.input();
  return {call.threads, call.integer(), call.integer(), call.integer(), call.input(), call.input(), call.input(),
          call.norm(), call.norm(), rotation, rotation.dimension(2), bool(call.integer()), spans, spans.dimension(0),
          pages, pages.dimension(1), call.kv_array(), call.kv_array(), bool(call.integer()), bool(call.integer()),
          call.integer(), call.output_if_any()};
}

void sparse_attention(Call& call) {
  call.level.sparse.attention({attention_job(call), call.integer(), call.integer(), call.input()});
}

void indexer(Call& call) {
  call.skip_updated(2);
  const Buffer rotation = call.input(), spans = call.input(), pages = call.input();
  IndexerJob job{call.threads, call.integer(), call.integer(), call.integer(), call.integer(), call.input(),
                 call.input(), call.norm(), call.norm(), rotation, rotation.dimension(2), bool(call.integer()), spans,
                 spans.dimension(0), pages, pages.dimension(1), bool(call.integer()), call.output(), call.output()};
  if (job.q) job.chosen = call.output();
  call.level.sparse.indexer(job);
}

HANDLER(sparse_attention);
HANDLER(indexer);

}  // namespace
}  // namespace jinfer
