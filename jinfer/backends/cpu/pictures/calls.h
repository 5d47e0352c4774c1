// The handlers of a picture's encoder.
#pragma once

#include "../call.h"
#include "jobs.h"

namespace jinfer {
namespace {

void transform_patches(Call& call) {
  const Buffer weight = call.input(), band = call.output();
  TransformJob job{Prelude(call.integer()), {weight, call.input(), weight.dimension(0), call.real()},
                   band, band.dimension(0), {call.threads, call.count(), call.input()}};
  job.linear.count = call.integer();
  job.linear.residual = call.input();
  for (int i = 0; i < job.linear.count; ++i) job.linear.projections[i] = {call.matrix(), call.input(), call.output()};
  call.level.pictures.transform(job);
}

void attend_patches(Call& call) {
  call.level.pictures.attend({call.threads, call.count(), call.integer(), call.integer(), call.input(), call.input(),
                              call.input(), call.input(), call.output(), call.output()});
}

HANDLER(transform_patches);
HANDLER(attend_patches);

}  // namespace
}  // namespace jinfer
