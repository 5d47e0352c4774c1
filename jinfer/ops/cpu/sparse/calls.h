// The handlers of sparse attention.
#pragma once

#include "../call.h"
#include "jobs.h"

namespace jinfer {
namespace {

}  // namespace
}  // namespace jinfer
