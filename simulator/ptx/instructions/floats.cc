// Floating-point arithmetic. An approximate instruction gives the host's result, which is within the ISA's bounds.
#include "ptx/numbers.h"
#include "ptx/table.h"

namespace sim::ptx {
namespace {

template <class T>
void add_arithmetic(Table& table, const std::string& type) {
  std::string rounding = "{,.rn,.rz,.rm,.rp}";
  std::string flush = sizeof(T) == 4 ? "{,.ftz}" : "";
  std::string saturate = sizeof(T) == 4 ? "{,.sat}" : "";
  table.add("mov" + type, [](T a) { return a; });
  table.add("selp" + type, [](T a, T b, bool first) { return first ? a : b; });
  table.add("add" + rounding + flush + saturate + type, [](T a, T b) { return a + b; });
  table.add("sub" + rounding + flush + saturate + type, [](T a, T b) { return a - b; });
  table.add("mul" + rounding + flush + saturate + type, [](T a, T b) { return a * b; });
  table.add("{fma,mad}" + rounding + flush + saturate + type, [](T a, T b, T c) { return std::fma(a, b, c); });
  table.add("div.{rn,rz,rm,rp,approx,full}" + flush + type, [](T a, T b) { return a / b; });
  table.add("rcp.{rn,rz,rm,rp,approx}{,.ftz}" + type, [](T a) { return 1 / a; });
  table.add("sqrt.{rn,rz,rm,rp,approx}" + flush + type, [](T a) { return std::sqrt(a); });
  table.add("rsqrt.approx{,.ftz}" + type, [](T a) { return 1 / std::sqrt(a); });
  table.add("neg" + flush + type, [](T a) { return -a; });
  table.add("abs" + flush + type, [](T a) { return std::abs(a); });
  table.add("min" + flush + type, [](T a, T b) { return minimum(a, b); });
  table.add("max" + flush + type, [](T a, T b) { return maximum(a, b); });
  table.add("copysign" + type, [](T sign, T magnitude) { return std::copysign(magnitude, sign); });
  table.add("testp.finite" + type, [](T a) { return std::isfinite(a); });
  table.add("testp.infinite" + type, [](T a) { return std::isinf(a); });
  table.add("testp.notanumber" + type, [](T a) { return std::isnan(a); });
}

// Adds an instruction for one 16-bit float and for a pair, given the same function on floats.
template <class Format, class Function, class... Words>
void add_narrowed(Table& table, const std::string& name) {
  std::string opcodes = name + "." + Format::kName;
  table.add(opcodes, [](Words... a) { return u16(Format::narrow(Function()(Format::widen(a)...))); });
  table.add(opcodes + "x2", [](Words... a) {
    u32 low = Format::narrow(Function()(Format::widen(a)...));
    u32 high = Format::narrow(Function()(Format::widen(a >> 16)...));
    return low | high << 16;
  });
}

template <class Format, class Function>
void add_half(Table& table, const std::string& name, Function) {
  if constexpr (std::is_invocable_v<Function, float>) {
    add_narrowed<Format, Function, u32>(table, name);
  } else if constexpr (std::is_invocable_v<Function, float, float>) {
    add_narrowed<Format, Function, u32, u32>(table, name);
  } else {
    add_narrowed<Format, Function, u32, u32, u32>(table, name);
  }
}

// A float has over twice the precision, so a sum or a product may be rounded twice. A fused multiply-add may not.
template <class Format>
void add_half_arithmetic(Table& table) {
  add_half<Format>(table, "add{,.rn}", [](float a, float b) { return a + b; });
  add_half<Format>(table, "sub{,.rn}", [](float a, float b) { return a - b; });
  add_half<Format>(table, "mul{,.rn}", [](float a, float b) { return a * b; });
  add_half<Format>(table, "fma.rn", [](float a, float b, float c) { return add_to_odd(a * b, c); });
  add_half<Format>(table, "neg", [](float a) { return -a; });
  add_half<Format>(table, "abs", [](float a) { return std::abs(a); });
  add_half<Format>(table, "min", [](float a, float b) { return minimum(a, b); });
  add_half<Format>(table, "max", [](float a, float b) { return maximum(a, b); });
  add_half<Format>(table, "min.NaN", [](float a, float b) { return unless_nan(a, b, minimum(a, b)); });
  add_half<Format>(table, "max.NaN", [](float a, float b) { return unless_nan(a, b, maximum(a, b)); });
  add_half<Format>(table, "ex2.approx", [](float a) { return std::exp2(a); });
  add_half<Format>(table, "tanh.approx", [](float a) { return std::tanh(a); });
}

}  // namespace

void add_float_instructions(Table& table) {
  add_arithmetic<float>(table, ".f32");
  add_arithmetic<double>(table, ".f64");
  add_half_arithmetic<Float16>(table);
  add_half_arithmetic<BFloat16>(table);
  table.add("min{,.ftz}.NaN.f32", [](float a, float b) { return unless_nan(a, b, minimum(a, b)); });
  table.add("max{,.ftz}.NaN.f32", [](float a, float b) { return unless_nan(a, b, maximum(a, b)); });
  table.add("ex2.approx{,.ftz}.f32", [](float a) { return std::exp2(a); });
  table.add("lg2.approx{,.ftz}.f32", [](float a) { return std::log2(a); });
  table.add("sin.approx{,.ftz}.f32", [](float a) { return std::sin(a); });
  table.add("cos.approx{,.ftz}.f32", [](float a) { return std::cos(a); });
  table.add("tanh.approx.f32", [](float a) { return std::tanh(a); });
}

}  // namespace sim::ptx
