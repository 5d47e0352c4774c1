// The kernels for one instruction set. Everything here has internal linkage or a name of its level, and the standard
// library's templates are avoided: the linker keeps one copy of shared inline code, which could then hold instructions
// of another level.
#include "attention/dense.h"
#include "delta.h"
#include "matmul/embed.h"
#include "matmul/experts.h"
#include "matmul/linear.h"
#include "vision/level.h"
#include "sparse/level.h"
#include "hyper_connections/level.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace jinfer {

static bool has_format(int format) { return kernels_for(format); }

extern const Level JINFER_LEVEL = {NAME_OF(JINFER_LEVEL), has_format, embed, linear, attention, delta_net, experts,
                                   kVisionKernels, kSparseKernels, kHyperKernels};

}  // namespace jinfer
