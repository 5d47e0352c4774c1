// The kernels of a picture's encoder, for one instruction set.
#pragma once

#include "attention.h"
#include "transform.h"

namespace jinfer {

static constexpr PictureKernels kPictureKernels = {transform_patches, attend_patches};

}  // namespace jinfer
