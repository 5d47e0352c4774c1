// The kernels as XLA handlers.
#include <algorithm>
#include <cmath>

#include "call.h"
#include "pictures/calls.h"
#include "sample.h"
#include "sparse/calls.h"
#include "streams/calls.h"

namespace jinfer {
namespace {

// Leaves its outputs as they were allocated, so that their pages become resident only when they are used.
void reserve(Call&) {}

void embed(Call& call) {
  call.level.embed({call.threads, call.count(), call.matrix(), call.input(), call.output()});
}

void linear(Call& call) {
  LinearJob job{call.threads, call.count(), call.input(), call.norm(), call.integer()};
  job.gated = call.integer();
  job.residual = call.input();
  for (int i = 0; i < job.count; ++i) {
    job.projections[i] = {call.matrix(), call.input(), job.gated && i ? job.projections[0].out : call.output()};
  }
  call.level.linear(job);
}

void experts(Call& call) {
  call.level.experts({call.threads, call.count(), call.integer(), call.integer(), call.input(), call.norm(),
                      call.input(), call.input(), call.input(), call.stack(), call.stack(), call.stack(),
                      call.output(), bool(call.integer())});
}

void rotation(Call& call) {
  const int tokens = call.count(), pairs = call.integer();
  const int32_t *coordinates = call.input(), *axes = call.input();
  const float *frequencies = call.input(), magnitude = call.real();
  float* out = call.output();
  parallel(call.threads, tokens, [&](int token, int) {
    for (int i = 0; i < pairs; ++i) {
      const float angle = float(coordinates[3 * token + axes[i]]) * frequencies[i];
      out[2 * token * pairs + i] = magnitude * std::cos(angle);
      out[(2 * token + 1) * pairs + i] = magnitude * std::sin(angle);
    }
  });
}

void attention(Call& call) { call.level.attention(attention_job(call)); }

void delta_net(Call& call) {
  call.skip_updated(2);
  const Buffer spans = call.input();
  call.level.delta_net({call.threads, call.integer(), call.integer(), call.integer(), call.integer(), call.input(),
                        call.input(), call.input(), call.input(), call.input(), call.input(), call.input(), call.norm(),
                        spans, spans.dimension(0), call.output(), call.output(), call.output_if_any(),
                        bool(call.integer())});
}

void take_row(Call& call) {
  const size_t index = call.count();
  for (int left = call.integer(); left > 0; --left) {
    const Buffer array = call.input();
    std::copy_n(array.row(index), array.row_bytes(), static_cast<uint8_t*>(call.output()));
  }
}

void put_row(Call& call) {
  const int arrays = call.integer();
  call.skip_updated(arrays);
  const size_t index = call.count();
  for (int i = 0; i < arrays; ++i) {
    const Buffer array = call.output();
    std::copy_n(static_cast<uint8_t*>(call.input()), array.row_bytes(), array.row(index));
  }
}

void sample(Call& call) {
  const Buffer history = call.input(), logits = call.input();
  sample_rows({call.threads, logits.dimension(0), logits.dimension(1), history.dimension(1), logits, call.input(),
               call.input(), call.input(), call.input(), call.input(), history, call.output()});
}

void logprobs(Call& call) {
  const Buffer logits = call.input();
  logprob_rows({call.threads, logits.dimension(0), logits.dimension(1), call.integer(), logits, call.input(),
                call.output(), call.output()});
}

}  // namespace

HANDLER(reserve);
HANDLER(embed);
HANDLER(linear);
HANDLER(rotation);
HANDLER(attention);
HANDLER(delta_net);
HANDLER(experts);
HANDLER(take_row);
HANDLER(put_row);
HANDLER(sample);
HANDLER(logprobs);

#pragma GCC visibility push(default)

extern "C" const char* jinfer_kernel_name(size_t index) {
  return index < handlers.size() ? handlers[index].name : nullptr;
}
extern "C" XLA_FFI_Handler* jinfer_handler(size_t index) { return handlers[index].function; }
extern "C" const char* jinfer_level_name(int index) { return level(index) ? level(index)->name : nullptr; }
extern "C" int jinfer_has_format(int format) { return level(0)->has_format(format); }
extern "C" void jinfer_report_crashes() { report_crashes(); }
extern "C" void jinfer_free_scratch() { free_idle_scratch(); }
extern "C" uint64_t jinfer_finished_calls() { return finished_calls(); }

#pragma GCC visibility pop

}  // namespace jinfer
