// The kernels of parallel residual streams, for one instruction set.
#pragma once

#include "mixing.h"
#include "ngrams.h"

namespace jinfer {

static constexpr StreamKernels kStreamKernels = {
    open_streams, scaled_silu, blend_streams, add_to_streams, slide<int32_t>, look_up_ngrams, add_ngrams};

}  // namespace jinfer
