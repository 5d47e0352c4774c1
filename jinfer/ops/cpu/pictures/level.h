// The kernels of a picture's encoder, for one instruction set.
#pragma once

#include "jobs.h"

namespace jinfer {

static constexpr PictureKernels kPictureKernels = {};

}  // namespace jinfer
