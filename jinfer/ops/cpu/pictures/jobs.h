// The jobs of a picture's encoder.
#pragma once

#include "../kernels.h"

namespace jinfer {

struct PictureKernels {};

}  // namespace jinfer
