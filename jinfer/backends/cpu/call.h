// All handlers take the same kind of call, which Python's `cpu.call` makes: buffers in a fixed order, with an empty one
// for what is absent, and lists of whole and real numbers.
#pragma once

#include <exception>
#include <vector>

#include "crash.h"
#include "kernels.h"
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

template <void (*kKernel)(Call&), const char* kName>
ffi::Error handle(ffi::RemainingArgs inputs, ffi::RemainingRets outputs, ffi::Span<const int64_t> integers,
                  ffi::Span<const float> reals) {
  try {
    NamedForCrash named(kName);
    Running running;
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

struct Handler {
  const char* name;
  XLA_FFI_Handler* function;
};

std::vector<Handler> handlers;

#define HANDLER(name)                                                             \
  constexpr char name##_name[] = #name;                                           \
  XLA_FFI_DEFINE_HANDLER(name##_handler, (handle<name, name##_name>), binding()); \
  const bool name##_listed = (handlers.push_back({name##_name, name##_handler}), true)

}  // namespace
}  // namespace jinfer
