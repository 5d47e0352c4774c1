// The kernels of sparse attention, for one instruction set.
#pragma once

#include "attention.h"
#include "indexer.h"

namespace jinfer {

static constexpr SparseKernels kSparseKernels = {indexer, sparse_attention};

}  // namespace jinfer
