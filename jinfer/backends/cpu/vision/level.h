// The kernels of the vision encoder, for one instruction set.
#pragma once

#include "attention.h"
#include "linear.h"

namespace jinfer {

static constexpr VisionKernels kVisionKernels = {vision_linear, vision_attention};

}  // namespace jinfer
