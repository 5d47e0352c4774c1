// The kernels for one instruction set. Everything here has internal linkage or a name of its level, and the standard
// library's templates are avoided: the linker keeps one copy of shared inline code, which could then hold instructions
// of another level.
#include "attention.h"
#include "delta.h"
#include "embed.h"
#include "experts.h"
#include "linear.h"
#include "pictures/level.h"
#include "sparse/level.h"
#include "streams/level.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace jinfer {

static bool has_format(int format) { return kernels_for(format); }

extern const Level JINFER_LEVEL = {NAME_OF(JINFER_LEVEL), has_format, embed, linear, attention, delta_net, experts,
                                   kPictureKernels, kSparseKernels, kStreamKernels};

}  // namespace jinfer
