// The kernels of parallel residual streams, for one instruction set.
#pragma once

#include "jobs.h"

namespace jinfer {

static constexpr StreamKernels kStreamKernels = {};

}  // namespace jinfer
