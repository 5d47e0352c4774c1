// The handlers of parallel residual streams.
#pragma once

#include "../call.h"
#include "jobs.h"

namespace jinfer {
namespace {

}  // namespace
}  // namespace jinfer
