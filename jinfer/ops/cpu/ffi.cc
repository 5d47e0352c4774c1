// The kernels as XLA handlers. All take the same kind of call, which Python's `cpu.call` makes: buffers in a fixed
// order, with an empty one for what is absent, and lists of whole and real numbers.
#include <algorithm>
#include <cmath>
#include <exception>

#include "kernels.h"
#include "sample.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace jinfer {
namespace {

namespace ffi = xla::ffi;

struct Buffer {
  ffi::AnyBuffer buffer;

  int dimension(int axis) const { return buffer.dimensions()[axis]; }
  template <class T>
  operator T*() const { return buffer.element_count() ? static_cast<T*>(buffer.untyped_data()) : nullptr; }
  size_t row_bytes() const { return buffer.size_bytes() / dimension(0); }
  uint8_t* row(size_t index) const { return static_cast<uint8_t*>(*this) + index * row_bytes(); }
};

// Hands out the parts of a call in order. Braces, unlike a function's arguments, evaluate from left to right.
class Call {
 public:
  Call(ffi::RemainingArgs inputs, ffi::RemainingRets outputs, const int64_t* integers, const float* reals)
      : inputs_(inputs), outputs_(outputs), integers_(integers), reals_(reals), level(*jinfer::level(integer())),
        threads(integer()) {}

  Buffer input() { return {inputs_.get<ffi::AnyBuffer>(next_input_++).value()}; }
  Buffer output() { return {*outputs_.get<ffi::AnyBuffer>(next_output_++).value()}; }
  float* output_if_any() { return next_output_ < outputs_.size() ? static_cast<float*>(output()) : nullptr; }
  int integer() { return *integers_++; }
  float real() { return *reals_++; }

  int count() { return *static_cast<const int32_t*>(input()); }
  Norm norm() { return {input(), real()}; }
  Matrix matrix() {
    const uint8_t* data = input();
    return {data + integer(), integer(), integer(), integer()};
  }
  Stack stack() { return {matrix(), integer(), integer()}; }
  KvArray kv_array() { return {output(), output(), KvType(integer())}; }
  void skip_updated(int count) { next_input_ += count; }  // they are also the first outputs

 private:
  ffi::RemainingArgs inputs_;
  ffi::RemainingRets outputs_;
  const int64_t* integers_;
  const float* reals_;
  size_t next_input_ = 0, next_output_ = 0;

 public:
  const Level& level;
  const int threads;
};

// Leaves its outputs as they were allocated, so that their pages become resident only when they are used.
void reserve(Call&) {}

void embed(Call& call) {
  call.level.embed({call.threads, call.count(), call.matrix(), call.input(), call.output()});
}

void linear(Call& call) {
  LinearJob job{call.threads, call.count(), call.input(), call.norm(), call.integer()};
  job.gated = call.integer();
  job.residual = call.input();
  for (int i = 0; i < job.count; ++i) {
    job.projections[i] = {call.matrix(), call.input(), job.gated && i ? job.projections[0].out : call.output()};
  }
  call.level.linear(job);
}

void experts(Call& call) {
  call.level.experts({call.threads, call.count(), call.integer(), call.integer(), call.input(), call.norm(),
                      call.input(), call.input(), call.input(), call.stack(), call.stack(), call.stack(),
                      call.output()});
}

void rotation(Call& call) {
  const int tokens = call.count(), pairs = call.integer();
  const int32_t *coordinates = call.input(), *axes = call.input();
  const float *frequencies = call.input(), magnitude = call.real();
  float* out = call.output();
  parallel(call.threads, tokens, [&](int token, int) {
    for (int i = 0; i < pairs; ++i) {
      const float angle = float(coordinates[3 * token + axes[i]]) * frequencies[i];
      out[2 * token * pairs + i] = magnitude * std::cos(angle);
      out[(2 * token + 1) * pairs + i] = magnitude * std::sin(angle);
    }
  });
}

void attention(Call& call) {
  call.skip_updated(4);
  const Buffer rotation = call.input(), spans = call.input(), pages = call.input();
  call.level.attention({call.threads, call.integer(), call.integer(), call.integer(), call.input(), call.input(),
                        call.input(), call.norm(), call.norm(), rotation, rotation.dimension(2), bool(call.integer()),
                        spans, spans.dimension(0), pages, pages.dimension(1), call.kv_array(), call.kv_array(),
                        bool(call.integer()), bool(call.integer()), call.integer(), call.output_if_any()});
}

void delta_net(Call& call) {
  call.skip_updated(2);
  const Buffer spans = call.input();
  call.level.delta_net({call.threads, call.integer(), call.integer(), call.integer(), call.integer(), call.input(),
                        call.input(), call.input(), call.input(), call.input(), call.input(), call.input(), call.norm(),
                        spans, spans.dimension(0), call.output(), call.output(), call.output_if_any()});
}

void take_row(Call& call) {
  const size_t index = call.count();
  for (int left = call.integer(); left > 0; --left) {
    const Buffer array = call.input();
    std::copy_n(array.row(index), array.row_bytes(), static_cast<uint8_t*>(call.output()));
  }
}

void put_row(Call& call) {
  const int arrays = call.integer();
  call.skip_updated(arrays);
  const size_t index = call.count();
  for (int i = 0; i < arrays; ++i) {
    const Buffer array = call.output();
    std::copy_n(static_cast<uint8_t*>(call.input()), array.row_bytes(), array.row(index));
  }
}

void sample(Call& call) {
  const Buffer history = call.input(), logits = call.input();
  sample_rows({call.threads, logits.dimension(0), logits.dimension(1), history.dimension(1), logits, call.input(),
               call.input(), call.input(), call.input(), call.input(), history, call.output()});
}

void logprobs(Call& call) {
  const Buffer logits = call.input();
  logprob_rows({call.threads, logits.dimension(0), logits.dimension(1), call.integer(), logits, call.input(),
                call.output(), call.output()});
}

template <void (*kKernel)(Call&)>
ffi::Error handle(ffi::RemainingArgs inputs, ffi::RemainingRets outputs, ffi::Span<const int64_t> integers,
                  ffi::Span<const float> reals) {
  try {
    FlushDenormals flush;
    Call call(inputs, outputs, integers.begin(), reals.begin());
    kKernel(call);
    return ffi::Error::Success();
  } catch (const std::exception& error) {  // no memory for scratch, or no more threads
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, error.what());
  }
}

auto binding() {
  return ffi::Ffi::Bind()
      .RemainingArgs()
      .RemainingRets()
      .Attr<ffi::Span<const int64_t>>("integers")
      .Attr<ffi::Span<const float>>("reals");
}

}  // namespace

#pragma GCC visibility push(default)

#define HANDLER(name) XLA_FFI_DEFINE_HANDLER_SYMBOL(jinfer_##name, handle<name>, binding())
HANDLER(reserve);
HANDLER(embed);
HANDLER(linear);
HANDLER(rotation);
HANDLER(attention);
HANDLER(delta_net);
HANDLER(experts);
HANDLER(take_row);
HANDLER(put_row);
HANDLER(sample);
HANDLER(logprobs);

extern "C" const char* jinfer_level_name(int index) { return level(index) ? level(index)->name : nullptr; }
extern "C" int jinfer_has_format(int format) { return level(0)->has_format(format); }

#pragma GCC visibility pop

}  // namespace jinfer
