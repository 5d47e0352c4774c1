// Makes XLA FFI handlers from plain functions. A function's parameter list is the handler's whole signature:
//
//   HANDLER(scale, In<float> x, Out<float> out, float factor) { ... }
//
// Buffers are checked against their element types, and every other parameter is an attribute of the same name.
// __init__.py reads the same list, so Python passes each argument by its name.
#pragma once

#include <exception>
#include <string>
#include <type_traits>
#include <vector>

#include "crash.h"
#include "kernels.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace jinfer {
namespace {

namespace ffi = xla::ffi;

using Half = uint16_t;

// XLA's buffer for each element type. That of `void` may hold any.
template <class T>
struct XlaBuffer { using Type = ffi::AnyBuffer; };
template <> struct XlaBuffer<float> { using Type = ffi::Buffer<ffi::F32>; };
template <> struct XlaBuffer<Half> { using Type = ffi::Buffer<ffi::F16>; };
template <> struct XlaBuffer<int32_t> { using Type = ffi::Buffer<ffi::S32>; };
template <> struct XlaBuffer<uint32_t> { using Type = ffi::Buffer<ffi::U32>; };
template <> struct XlaBuffer<uint8_t> { using Type = ffi::Buffer<ffi::U8>; };

// A buffer that converts to a pointer. An absent argument arrives as an empty buffer, whose pointer is null.
template <class T>
class View {
 public:
  using Buffer = typename XlaBuffer<std::remove_const_t<T>>::Type;

  View(Buffer buffer)
      : data_(buffer.element_count() ? buffer.untyped_data() : nullptr), dimensions_(buffer.dimensions()) {}
  View(ffi::Result<Buffer> result) : View(*result) {}

  operator T*() const { return as<T>(); }
  template <class Other>
  Other* as() const { return static_cast<Other*>(data_); }
  int dimension(int axis) const { return data_ ? dimensions_[axis] : 0; }

 private:
  void* data_;
  ffi::Span<const int64_t> dimensions_;
};

template <class T>
using In = View<const T>;
template <class T>
using Out = View<T>;
template <class T>
using InOut = View<T>;  // an output that shares its memory with an input

// Lists of buffers. Each comes after all single buffers of its direction.
using InList = ffi::RemainingArgs;
using OutList = ffi::RemainingRets;
using InOutList = ffi::RemainingRets;

using Ints = ffi::Span<const int32_t>;

template <class T>
In<T> at(const InList& list, int index) { return list.get<typename In<T>::Buffer>(index).value(); }
template <class T>
Out<T> at(const OutList& list, int index) { return list.get<typename Out<T>::Buffer>(index).value(); }

// The attributes that every handler has.
struct Cpu {
  const Level& level;
  int threads;
};

template <class... Parameters>
struct Kernel {
  void (*function)(Cpu, Parameters...);
  const char* name;

  // The inputs that share memory with outputs come last, and the function sees only those outputs.
  template <class... Aliased>
  ffi::Error operator()(int32_t level_index, int32_t threads, Parameters... arguments, Aliased...) const {
    try {
      NamedForCrash named(name);
      Running running;
      FlushDenormals flush;
      function({*level(level_index), threads}, arguments...);
      return ffi::Error::Success();
    } catch (const std::exception& error) {  // no memory for scratch, or no more threads
      return ffi::Error(ffi::ErrorCode::kResourceExhausted, error.what());
    }
  }
};

template <class T>
struct Tag {};

template <class Binding, class T>
auto bind_one(Binding&& binding, Tag<View<T>>, const std::string&) {
  if constexpr (std::is_const_v<T>) return std::move(binding).template Arg<typename View<T>::Buffer>();
  else return std::move(binding).template Ret<typename View<T>::Buffer>();
}
template <class Binding>
auto bind_one(Binding&& binding, Tag<InList>, const std::string&) { return std::move(binding).RemainingArgs(); }
template <class Binding>
auto bind_one(Binding&& binding, Tag<OutList>, const std::string&) { return std::move(binding).RemainingRets(); }
template <class Binding, class T>
auto bind_one(Binding&& binding, Tag<T>, const std::string& name) { return std::move(binding).template Attr<T>(name); }

template <class Binding, class... Parameters>
ffi::Ffi* bind_all(Binding&& binding, Kernel<Parameters...> kernel, const std::string&) {
  if constexpr ((std::is_same_v<Parameters, InList> || ...)) return std::move(binding).To(kernel).release();
  else return std::move(binding).RemainingArgs().To(kernel).release();
}

// `signature` is the text of the parameters that are still to be bound, each followed by a comma.
template <class Binding, class Function, class First, class... Rest>
ffi::Ffi* bind_all(Binding&& binding, Function kernel, const std::string& signature, First first, Rest... rest) {
  const size_t end = signature.find(',');
  const size_t start = signature.rfind(' ', end) + 1;
  const std::string name = signature.substr(start, end - start);
  return bind_all(bind_one(std::move(binding), first, name), kernel, signature.substr(end + 1), rest...);
}

template <class... Parameters>
ffi::Ffi* bind_kernel(void (*function)(Cpu, Parameters...), const char* name, const char* signature) {
  return bind_all(ffi::Ffi::Bind().Attr<int32_t>("level").Attr<int32_t>("threads"),
                  Kernel<Parameters...>{function, name}, std::string(signature) + ",", Tag<Parameters>{}...);
}

struct Handler {
  const char* name;
  const char* signature;
  XLA_FFI_Handler* function;
};

std::vector<Handler> handlers;

#define HANDLER(name, ...)                                                                      \
  void name(Cpu cpu, __VA_ARGS__);                                                              \
  XLA_FFI_Error* name##_handler(XLA_FFI_CallFrame* frame) {                                     \
    static const ffi::Ffi* const bound = bind_kernel(name, #name, #__VA_ARGS__);                \
    return bound->Call(frame);                                                                  \
  }                                                                                             \
  const bool name##_listed = (handlers.push_back({#name, #__VA_ARGS__, name##_handler}), true); \
  void name(Cpu cpu, __VA_ARGS__)

// How several matrices lie in their buffers: each attribute has one number for each of them.
struct Layouts {
  Ints offsets, formats, rows, columns;

  Matrix matrix(int index, const uint8_t* data) const {
    return {data + offsets[index], formats[index], rows[index], columns[index]};
  }
};

}  // namespace
}  // namespace jinfer
