// `cvt`, whose opcode names the result's type and then the source's.
#include <limits>

#include "ptx/numbers.h"
#include "ptx/table.h"

namespace sim::ptx {
namespace {

template <class T>
std::string name_of() {
  std::string kind = std::is_floating_point_v<T> ? ".f" : std::is_signed_v<T> ? ".s" : ".u";
  return kind + std::to_string(8 * sizeof(T));
}

// A float that is out of an integer type's range becomes the nearest end of it, and NaN becomes 0.
template <class Integer, class Float>
Integer clamped(Float whole) {
  using Limits = std::numeric_limits<Integer>;
  if (whole != whole) return 0;
  if (whole <= Float(Limits::min())) return Limits::min();
  if (whole >= Float(Limits::max())) return Limits::max();
  return Integer(whole);
}

template <class Integer, class Float>
void add_between(Table& table) {
  std::string types = "{,.ftz}{,.sat}" + name_of<Integer>() + name_of<Float>();
  table.add("cvt.rni" + types, [](Float a) { return clamped<Integer>(std::nearbyint(a)); });
  table.add("cvt.rzi" + types, [](Float a) { return clamped<Integer>(std::trunc(a)); });
  table.add("cvt.rmi" + types, [](Float a) { return clamped<Integer>(std::floor(a)); });
  table.add("cvt.rpi" + types, [](Float a) { return clamped<Integer>(std::ceil(a)); });
  table.add("cvt.{rn,rz,rm,rp}" + name_of<Float>() + name_of<Integer>(), [](Integer a) { return Float(a); });
}

template <class To, class... From>
void add_from_integers(Table& table) {
  (table.add("cvt" + name_of<To>() + name_of<From>(), [](From a) { return To(a); }), ...);
}

template <class... Integers>
void add_integers(Table& table) {
  (add_from_integers<Integers, Integers...>(table), ...);
  (add_between<Integers, float>(table), ...);
  (add_between<Integers, double>(table), ...);
}

template <class Float>
void add_whole_numbers(Table& table, const std::string& types) {
  table.add("cvt.rni" + types, [](Float a) { return std::nearbyint(a); });
  table.add("cvt.rzi" + types, [](Float a) { return std::trunc(a); });
  table.add("cvt.rmi" + types, [](Float a) { return std::floor(a); });
  table.add("cvt.rpi" + types, [](Float a) { return std::ceil(a); });
}

template <class Format>
u16 narrow_double(double a) {
  float nearest = float(a);
  double error = a - nearest;
  return Format::narrow(round_to_odd(nearest, (error > 0) - (error < 0)));
}

template <class Format, class... Integers>
void add_halves(Table& table) {
  std::string half = std::string(".") + Format::kName;
  table.add("cvt.f32" + half, [](u16 a) { return Format::widen(a); });
  table.add("cvt.f64" + half, [](u16 a) { return double(Format::widen(a)); });
  table.add("cvt.rn" + half + ".f32", [](float a) { return u16(Format::narrow(a)); });
  table.add("cvt.rn" + half + ".f64", [](double a) { return narrow_double<Format>(a); });
  table.add("cvt.rn" + half + "x2.f32",
            [](float high, float low) { return Format::narrow(high) << 16 | Format::narrow(low); });
  (table.add("cvt.rn" + half + name_of<Integers>(), [](Integers a) { return narrow_double<Format>(a); }), ...);
  (table.add("cvt.rzi" + name_of<Integers>() + half, [](u16 a) { return clamped<Integers>(Format::widen(a)); }), ...);
}

}  // namespace

void add_conversion_instructions(Table& table) {
  add_integers<u8, s8, u16, s16, u32, s32, u64, s64>(table);
  add_whole_numbers<float>(table, "{,.ftz}{,.sat}.f32.f32");
  add_whole_numbers<double>(table, ".f64.f64");
  add_halves<Float16, u8, s8, u16, s16, u32, s32>(table);
  add_halves<BFloat16, u8, s8, u16, s16, u32, s32>(table);
  table.add("cvt{,.ftz}{,.sat}.f32.f32", [](float a) { return a; });
  table.add("cvt{,.ftz}.f64.f32", [](float a) { return double(a); });
  table.add("cvt.{rn,rz,rm,rp}{,.ftz}.f32.f64", [](double a) { return float(a); });
}

}  // namespace sim::ptx
