// The handlers of parallel residual streams.
#pragma once

#include "../call.h"
#include "jobs.h"

namespace jinfer {
namespace {

void open_streams(Call& call) {
  call.level.streams.open({call.threads, call.count(), call.integer(), call.integer(), call.input(), call.norm(),
                           call.input(), call.output(), call.output_if_any()});
}

void scaled_silu(Call& call) {
  call.level.streams.silu({call.threads, call.count(), call.integer(), call.input(), call.real(), call.output()});
}

void blend_streams(Call& call) {
  call.level.streams.blend(
      {call.threads, call.count(), call.integer(), call.integer(), call.input(), call.input(), call.output()});
}

void add_to_streams(Call& call) {
  call.skip_updated(1);
  call.level.streams.add(
      {call.threads, call.count(), call.integer(), call.integer(), call.input(), call.input(), call.output()});
}

Spans spans_in(const Buffer& buffer) { return {buffer, buffer.dimension(0)}; }

void slide(Call& call) {
  call.skip_updated(1);
  call.level.streams.slide({spans_in(call.input()), call.input(), call.output(), call.integer(), call.integer()});
}

void look_up_ngrams(Call& call) {
  call.skip_updated(1);
  const Spans spans = spans_in(call.input());
  const int32_t* tokens = call.input();
  const Matrix table = call.matrix();
  const Window<int32_t> window{spans, tokens, call.output(), call.integer() - 1, 1};
  call.level.streams.look_up({call.threads, window, table, call.input(), call.input(), call.input(), call.integer(),
                              call.integer(), call.output()});
}

void add_ngrams(Call& call) {
  call.skip_updated(2);
  const int streams = call.integer(), width = call.integer(), taps = call.integer();
  float *x = call.output(), *stored = call.output(), *normalised = call.output();
  const Window<float> window{spans_in(call.input()), normalised, stored, call.integer(), streams * width};
  call.level.streams.add_ngrams({call.threads, streams, width, taps, window, call.input(), call.input(), call.norm(),
                                 call.norm(), call.norm(), call.input(), x, normalised});
}

}  // namespace

HANDLER(open_streams);
HANDLER(scaled_silu);
HANDLER(blend_streams);
HANDLER(add_to_streams);
HANDLER(slide);
HANDLER(look_up_ngrams);
HANDLER(add_ngrams);

}  // namespace jinfer
