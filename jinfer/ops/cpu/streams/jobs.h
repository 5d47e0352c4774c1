// The jobs of parallel residual streams.
#pragma once

#include "../kernels.h"

namespace jinfer {

struct StreamKernels {};

}  // namespace jinfer
