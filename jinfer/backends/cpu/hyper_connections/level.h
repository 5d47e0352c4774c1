// The kernels of hyper-connections, for one instruction set.
#pragma once

#include "mixing.h"
#include "ngrams.h"

namespace jinfer {

static constexpr HyperKernels kHyperKernels = {
    open_streams, scaled_silu, blend_streams, add_to_streams, slide<int32_t>, embed_ngrams, add_ngrams};

}  // namespace jinfer
