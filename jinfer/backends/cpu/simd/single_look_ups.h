// Table look-ups by ordinary loads, as gather instructions are slow on many processors.
#pragma once

#include "types.h"

namespace jinfer {
namespace {

// The entries for the eight 16-bit indices in part `part` of a vector in memory.
INLINE auto look_up_eight(const uint16_t* table, const U32& vector, int part) {
  const uint16_t* indices = reinterpret_cast<const uint16_t*>(&vector) + 8 * part;
  auto entries = Vector<uint16_t, 8>::Type(Vector<uint32_t, 4>::Type{load<uint32_t>(table + indices[0])});
  UNROLL for (int i = 1; i < 8; ++i) entries[i] = table[indices[i]];
  return entries;
}

}  // namespace
}  // namespace jinfer
