// The tensor formats, each described once for all levels and kernels.
//
// A kernel works on a panel: kLanes rows of a matrix, one to a lane. No sum ever crosses lanes, so a row's result
// is the same whatever is computed beside it. A format's `unpack` reads one block of each row of the panel and emits
// it as groups of 32 columns.
#pragma once

#include "formats/codebooks.h"
#include "formats/floats.h"
#include "formats/k_quants.h"
#include "formats/small_blocks.h"
#include "formats/value_tables.h"

namespace jinfer {
namespace {

template <class... Formats, class Body>
INLINE bool with_one_of(int id, const Body& body) {
  return ((id == Formats::kId && (body(Formats{}), true)) || ...);
}

// Calls `body` with the format whose GGUF type id is `id`, and tells whether there is one.
template <class Body>
INLINE bool with_format(int id, const Body& body) {
  return with_one_of<Float32, Float16<1, false>, Float16<30, true>, Q8_0, Nibbles<2, 4, false>, Nibbles<3, 4, true>,
                     Nibbles<6, 5, false>, Nibbles<7, 5, true>, Narrow<41, 1>, Narrow<42, 2>, Q2_K, Q3_K,
                     NibblesK<12, false>, NibblesK<13, true>, Q6_K, MXFP4, IQ4_NL, IQ4_XS, IQ3_XXS, IQ3_S, IQ2_XXS,
                     IQ2_XS, IQ2_S, IQ1_S, IQ1_M>(id, body);
}

template <class Format>
constexpr size_t row_bytes(int columns) { return size_t(columns) * Format::kBytes / Format::kValues; }

}  // namespace
}  // namespace jinfer
