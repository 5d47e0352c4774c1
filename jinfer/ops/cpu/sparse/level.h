// The kernels of sparse attention, for one instruction set.
#pragma once

#include "jobs.h"

namespace jinfer {

static constexpr SparseKernels kSparseKernels = {};

}  // namespace jinfer
