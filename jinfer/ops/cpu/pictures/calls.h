// The handlers of a picture's encoder.
#pragma once

#include "../call.h"
#include "jobs.h"

namespace jinfer {
namespace {

}  // namespace
}  // namespace jinfer
