// The handlers of the vision encoder.
#pragma once

#include "../binding.h"
#include "jobs.h"

namespace jinfer {
namespace {

// `weights` holds each layer's matrix and then its bias. `band` is scratch memory.
HANDLER(vision_linear, In<int32_t> count, In<float> x, In<float> norm_weight, In<float> norm_bias, In<float> residual,
        InList weights, Out<float> band, OutList outs, int32_t prologue, float epsilon, Ints offsets, Ints formats,
        Ints rows, Ints columns) {
  const Layouts layouts{offsets, formats, rows, columns};
  LinearJob linear{cpu.threads, *count, x, {}, int(formats.size())};
  linear.residual = residual;
  for (int i = 0; i < linear.count; ++i) {
    const Matrix matrix = layouts.matrix(i, at<uint8_t>(weights, 2 * i));
    linear.projections[i] = {matrix, at<float>(weights, 2 * i + 1), at<float>(outs, i)};
  }
  const LayerNorm norm{norm_weight, norm_bias, norm_weight.dimension(0), epsilon};
  cpu.level.vision.linear({Prologue(prologue), norm, band, band.dimension(0), linear});
}

// `by_head` is scratch memory.
HANDLER(vision_attention, In<int32_t> count, In<float> q, In<float> k, In<float> v, In<float> angles,
        Out<float> by_head, Out<float> out, int32_t heads) {
  cpu.level.vision.attention({cpu.threads, *count, heads, q.dimension(1) / heads, q, k, v, angles, by_head, out});
}

}  // namespace
}  // namespace jinfer
