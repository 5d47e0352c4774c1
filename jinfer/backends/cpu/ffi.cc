// The XLA handlers of the kernels, and the library's C interface. The ops in jinfer/ops define what each computes.
#include <algorithm>
#include <cmath>

#include "binding.h"
#include "hyper_connections/handlers.h"
#include "sample.h"
#include "sparse/handlers.h"
#include "vision/handlers.h"

namespace jinfer {
namespace {

// Leaves its outputs as they were allocated, so that their pages become resident only when they are used.
HANDLER(reserve, OutList arrays) {}

HANDLER(embed, In<int32_t> count, In<uint8_t> table, In<int32_t> ids, Out<float> out, Ints offsets, Ints formats,
        Ints rows, Ints columns) {
  const Layouts layouts{offsets, formats, rows, columns};
  cpu.level.embed({cpu.threads, *count, layouts.matrix(0, table), ids, out});
}

// `weights` holds each layer's matrix and then its bias. Gated layers share one output.
HANDLER(linear, In<int32_t> count, In<float> x, In<float> norm, In<float> residual, InList weights, OutList outs,
        float epsilon, bool gated, Ints offsets, Ints formats, Ints rows, Ints columns) {
  const Layouts layouts{offsets, formats, rows, columns};
  LinearJob job{cpu.threads, *count, x, {norm, epsilon}, int(formats.size())};
  job.gated = gated;
  job.residual = residual;
  for (int i = 0; i < job.count; ++i) {
    const Matrix matrix = layouts.matrix(i, at<uint8_t>(weights, 2 * i));
    job.projections[i] = {matrix, at<float>(weights, 2 * i + 1), at<float>(outs, gated ? 0 : i)};
  }
  cpu.level.linear(job);
}

// The lists describe one expert's gate, up and down matrices.
HANDLER(experts, In<int32_t> count, In<float> x, In<float> norm, In<float> router, In<float> shared,
        In<float> shared_logit, In<uint8_t> gate, In<uint8_t> up, In<uint8_t> down, Out<float> out, float epsilon,
        int32_t used, bool adds_input, Ints offsets, Ints formats, Ints rows, Ints columns, Ints first_rows,
        Ints row_steps) {
  const Layouts layouts{offsets, formats, rows, columns};
  const auto weights = [&](int index, const uint8_t* data) {
    return ExpertWeights{layouts.matrix(index, data), first_rows[index], row_steps[index]};
  };
  cpu.level.experts({cpu.threads, *count, router.dimension(1), used, x, {norm, epsilon}, router, shared, shared_logit,
                     weights(0, gate), weights(1, up), weights(2, down), out, adds_input});
}

HANDLER(rotation, In<int32_t> count, In<int32_t> coordinates, In<int32_t> axes, In<float> frequencies, Out<float> out,
        float magnitude) {
  const int pairs = axes.dimension(0);
  parallel(cpu.threads, *count, [&](int token, int) {
    for (int i = 0; i < pairs; ++i) {
      const float angle = float(coordinates[3 * token + axes[i]]) * frequencies[i];
      out[2 * token * pairs + i] = magnitude * std::cos(angle);
      out[(2 * token + 1) * pairs + i] = magnitude * std::sin(angle);
    }
  });
}

// With a `group`, it is sparse attention. Without `q`, it only stores the keys and values.
HANDLER(attention, In<float> q, In<float> k, In<float> v, In<float> q_norm, In<float> k_norm, In<float> rotation,
        In<int32_t> spans, In<int32_t> pages, In<int32_t> chosen, InOut<void> keys, InOut<Half> key_scales,
        InOut<void> values, InOut<Half> value_scales, Out<float> out, float q_epsilon, float k_epsilon, int32_t heads,
        int32_t head_size, bool interleaved, int32_t key_type, int32_t value_type, bool gated, bool causal,
        int32_t window, int32_t group) {
  const AttentionJob job{cpu.threads, heads, keys.dimension(1), head_size, q, k, v,
                         {q_norm, q_epsilon}, {k_norm, k_epsilon},
                         rotation, rotation.dimension(2), interleaved,
                         spans.as<Span>(), spans.dimension(0), pages, pages.dimension(1),
                         {keys.as<uint8_t>(), key_scales, KvType(key_type)},
                         {values.as<uint8_t>(), value_scales, KvType(value_type)},
                         gated, causal, window, out};
  if (group) cpu.level.sparse.attention({job, group, chosen.dimension(1), chosen});
  else cpu.level.attention(job);
}

HANDLER(delta_net, In<float> mixed, In<float> gate, In<float> beta, In<float> alpha, In<float> convolution,
        In<float> decay, In<float> alpha_bias, In<float> norm, In<int32_t> spans, InOut<float> windows,
        InOut<float> matrices, Out<float> out, float epsilon, int32_t key_heads, bool sigmoid_gate) {
  const int value_heads = matrices.dimension(1);
  const int size = matrices.dimension(2);
  const int taps = convolution.dimension(0);
  cpu.level.delta_net({cpu.threads, key_heads, value_heads, size, taps, mixed, gate, beta, alpha, convolution, decay,
                       alpha_bias, {norm, epsilon}, spans.as<Span>(), spans.dimension(0), windows, matrices, out,
                       sigmoid_gate});
}

HANDLER(take_row, In<int32_t> index, InList arrays, OutList rows) {
  for (size_t i = 0; i < rows.size(); ++i) {
    const size_t bytes = rows.get<ffi::AnyBuffer>(i).value()->size_bytes();
    std::copy_n(at<void>(arrays, i).as<uint8_t>() + *index * bytes, bytes, at<void>(rows, i).as<uint8_t>());
  }
}

HANDLER(put_row, In<int32_t> index, InList rows, InOutList arrays) {
  for (size_t i = 0; i < arrays.size(); ++i) {
    const size_t bytes = rows.get<ffi::AnyBuffer>(i).value().size_bytes();
    std::copy_n(at<void>(rows, i).as<uint8_t>(), bytes, at<void>(arrays, i).as<uint8_t>() + *index * bytes);
  }
}

HANDLER(sample, In<float> logits, In<int32_t> rows, In<int32_t> masks, In<int32_t> settings, In<float> biases,
        In<int32_t> breakers, In<int32_t> history, Out<int32_t> tokens) {
  sample_rows({cpu.threads, logits.dimension(0), logits.dimension(1), history.dimension(1), logits,
               rows.as<SampleRow>(), masks.as<uint32_t>(), settings.as<Settings>(), biases, breakers.as<uint32_t>(),
               history, tokens});
}

HANDLER(logprobs, In<float> logits, In<int32_t> sampled, Out<int32_t> tokens, Out<float> values) {
  const int alternatives = tokens.dimension(1) - 1;
  logprob_rows({cpu.threads, logits.dimension(0), logits.dimension(1), alternatives, logits, sampled, tokens, values});
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" const char* jinfer_kernel_name(size_t index) {
  return index < handlers.size() ? handlers[index].name : nullptr;
}
extern "C" const char* jinfer_kernel_signature(size_t index) { return handlers[index].signature; }
extern "C" XLA_FFI_Handler* jinfer_handler(size_t index) { return handlers[index].function; }
extern "C" const char* jinfer_level_name(int index) { return level(index) ? level(index)->name : nullptr; }
extern "C" int jinfer_has_format(int format) { return level(0)->has_format(format); }
extern "C" void jinfer_report_crashes() { report_crashes(); }
extern "C" void jinfer_free_scratch() { free_idle_scratch(); }
extern "C" uint64_t jinfer_finished_calls() { return finished_calls(); }

#pragma GCC visibility pop

}  // namespace jinfer
