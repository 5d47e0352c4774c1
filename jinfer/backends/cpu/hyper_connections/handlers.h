// The handlers of hyper-connections and of n-gram embeddings.
#pragma once

#include "../binding.h"
#include "jobs.h"

namespace jinfer {
namespace {

HANDLER(open_streams, In<int32_t> count, In<float> x, In<float> norm, In<float> inject, Out<float> y,
        Out<float> shares, float epsilon, int32_t streams) {
  cpu.level.hyper.open({cpu.threads, *count, streams, x.dimension(1) / streams, x, {norm, epsilon}, inject, y, shares});
}

HANDLER(scaled_silu, In<int32_t> count, In<float> x, Out<float> out, float scale) {
  cpu.level.hyper.silu({cpu.threads, *count, x.dimension(1), x, scale, out});
}

HANDLER(blend_streams, In<int32_t> count, In<float> y, In<float> gates, Out<float> out, int32_t streams) {
  cpu.level.hyper.blend({cpu.threads, *count, streams, out.dimension(1), y, gates, out});
}

HANDLER(add_to_streams, In<int32_t> count, In<float> shares, In<float> result, InOut<float> x) {
  cpu.level.hyper.add({cpu.threads, *count, shares.dimension(1), result.dimension(1), shares, result, x});
}

Spans spans_in(In<int32_t> buffer) { return {buffer.as<Span>(), buffer.dimension(0)}; }

// A row has `width` elements, of any type with four bytes.
HANDLER(slide, In<void> x, In<int32_t> spans, InOut<void> window, int32_t width) {
  cpu.level.hyper.slide({spans_in(spans), x.as<int32_t>(), window.as<int32_t>(), window.dimension(1), width});
}

// Each of the `multipliers` takes two words.
HANDLER(embed_ngrams, In<int32_t> tokens, In<int32_t> spans, In<uint8_t> table, In<uint32_t> multipliers,
        In<int32_t> moduli, In<int32_t> first_rows, InOut<int32_t> last, Out<float> out, int32_t boundary,
        Ints offsets, Ints formats, Ints rows, Ints columns) {
  const Layouts layouts{offsets, formats, rows, columns};
  const Window<int32_t> window{spans_in(spans), tokens, last, last.dimension(1), 1};
  cpu.level.hyper.embed_ngrams({cpu.threads, window, layouts.matrix(0, table), multipliers.as<uint64_t>(), moduli,
                                first_rows, moduli.dimension(0), boundary, out});
}

HANDLER(add_ngrams, In<float> keys, In<float> value, In<float> key_norm, In<float> query_norm, In<float> last_norm,
        In<float> convolution, In<int32_t> spans, InOut<float> x, InOut<float> window, Out<float> normalised,
        float key_epsilon, float query_epsilon, float last_epsilon) {
  const int width = value.dimension(1);
  const int streams = x.dimension(1) / width;
  const Window<float> recent{spans_in(spans), normalised, window, window.dimension(1), streams * width};
  cpu.level.hyper.add_ngrams({cpu.threads, streams, width, convolution.dimension(0), recent, keys, value,
                              {key_norm, key_epsilon}, {query_norm, query_epsilon}, {last_norm, last_epsilon},
                              convolution, x, normalised});
}

}  // namespace
}  // namespace jinfer
