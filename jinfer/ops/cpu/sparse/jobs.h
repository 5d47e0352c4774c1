// The jobs of sparse attention.
#pragma once

#include "../kernels.h"

namespace jinfer {

struct SparseKernels {};

}  // namespace jinfer
