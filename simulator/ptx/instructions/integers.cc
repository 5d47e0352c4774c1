// Integer arithmetic. The build makes signed overflow wrap, as it does in PTX.
#include <algorithm>
#include <limits>

#include "ptx/table.h"

namespace sim::ptx {
namespace {

// `Wide` has twice the bits of `T`.
template <class T, class Wide>
void add_arithmetic(Table& table, const std::string& type) {
  constexpr int bits = 8 * sizeof(T);
  table.add("add." + type, [](T a, T b) { return T(a + b); });
  table.add("sub." + type, [](T a, T b) { return T(a - b); });
  table.add("mul.lo." + type, [](T a, T b) { return T(a * b); });
  table.add("mul.hi." + type, [](T a, T b) { return T(Wide(a) * Wide(b) >> bits); });
  table.add("mad.lo." + type, [](T a, T b, T c) { return T(a * b + c); });
  table.add("mad.hi." + type, [](T a, T b, T c) { return T((Wide(a) * Wide(b) >> bits) + c); });
  table.add("min." + type, [](T a, T b) { return T(std::min(a, b)); });
  table.add("max." + type, [](T a, T b) { return T(std::max(a, b)); });
  // The ISA leaves the result of a division by zero open. The host would trap on that, and on the least number / -1.
  table.add("div." + type, [](T a, T b) {
    if (b == 0) return T(-1);
    return std::is_signed_v<T> && b == T(-1) ? T(-a) : T(a / b);
  });
  table.add("rem." + type, [](T a, T b) {
    if (b == 0) return T(-1);
    return std::is_signed_v<T> && b == T(-1) ? T(0) : T(a % b);
  });
  if constexpr (bits < 64) {
    table.add("mul.wide." + type, [](T a, T b) { return Wide(Wide(a) * Wide(b)); });
    table.add("mad.wide." + type, [](T a, T b, Wide c) { return Wide(Wide(a) * Wide(b) + c); });
  }
  if constexpr (std::is_signed_v<T>) {
    table.add("neg." + type, [](T a) { return T(-a); });
    table.add("abs." + type, [](T a) { return T(a < 0 ? -a : a); });
  }
}

// Adds the products of the parts of `a` with as many bytes of `b`.
template <class A, class B>
u32 dot(u32 a, u32 b, u32 sum) {
  for (u32 i = 0; i < 4 / sizeof(A); ++i) sum += s32(A(a >> 8 * sizeof(A) * i)) * s32(B(b >> 8 * i));
  return sum;
}

template <class Byte, class Short, class B>
void add_dot_products(Table& table, const std::string& types) {
  table.add("dp4a." + types, [](u32 a, u32 b, u32 c) { return dot<Byte, B>(a, b, c); });
  table.add("dp2a.lo." + types, [](u32 a, u32 b, u32 c) { return dot<Short, B>(a, b, c); });
  table.add("dp2a.hi." + types, [](u32 a, u32 b, u32 c) { return dot<Short, B>(a, b >> 16, c); });
}

// Decodes a sum of `x` and the last operand, or their difference. It takes the carry flag in if `reads_carry`, and
// `.cc` sets the flag.
template <class T, class Wide, int sign>
void decode_with_carry(Decoder& decoder, Slot x, bool reads_carry) {
  constexpr Type type = type_of<T>();
  Handler total = lanewise([](T a, T b, bool carry) { return T(a + sign * (Wide(b) + carry)); });
  Handler overflow = lanewise([](T a, T b, bool carry) { return bool((a + sign * (Wide(b) + carry)) >> type.bits); });
  Slot carry = reads_carry ? decoder.carry_flag() : decoder.constant(0, kPredicate);
  std::vector<Slot> inputs{x, decoder.read(decoder.operands().back(), type), carry};
  Slot result = decoder.compute(total, type, inputs);
  if (decoder.has("cc")) decoder.emit(overflow, {decoder.carry_flag()}, inputs);
  decoder.emit(lanewise([](T a) { return a; }), {decoder.write(decoder.operand(0), type)}, {result});
}

template <class T, class Wide>
void add_extended_precision(Table& table, const std::string& bits) {
  constexpr Type type = type_of<T>();
  for (bool reads_carry : {false, true}) {
    std::string c = reads_carry ? "c" : "";
    std::string cc = reads_carry ? "{,.cc}" : ".cc";
    table.add_decoder("add" + c + cc + ".{u,s}" + bits, [=](Decoder& decoder) {
      decode_with_carry<T, Wide, 1>(decoder, decoder.read(decoder.operand(1), type), reads_carry);
    });
    table.add_decoder("sub" + c + cc + ".{u,s}" + bits, [=](Decoder& decoder) {
      decode_with_carry<T, Wide, -1>(decoder, decoder.read(decoder.operand(1), type), reads_carry);
    });
    table.add_decoder("mad" + c + ".{lo,hi}" + cc + ".u" + bits, [=](Decoder& decoder) {
      Handler low = lanewise([](T a, T b) { return T(a * b); });
      Handler high = lanewise([](T a, T b) { return T(Wide(a) * b >> 8 * sizeof(T)); });
      std::vector<Slot> factors{decoder.read(decoder.operand(1), type), decoder.read(decoder.operand(2), type)};
      Slot product = decoder.compute(decoder.has("hi") ? high : low, type, factors);
      decode_with_carry<T, Wide, 1>(decoder, product, reads_carry);
    });
  }
}

}  // namespace

void add_integer_instructions(Table& table) {
  add_arithmetic<u16, u32>(table, "u16");
  add_arithmetic<s16, s32>(table, "s16");
  add_arithmetic<u32, u64>(table, "u32");
  add_arithmetic<s32, s64>(table, "s32");
  add_arithmetic<u64, unsigned __int128>(table, "u64");
  add_arithmetic<s64, __int128>(table, "s64");
  add_dot_products<u8, u16, u8>(table, "u32.u32");
  add_dot_products<u8, u16, s8>(table, "u32.s32");
  add_dot_products<s8, s16, u8>(table, "s32.u32");
  add_dot_products<s8, s16, s8>(table, "s32.s32");
  add_extended_precision<u32, u64>(table, "32");
  add_extended_precision<u64, unsigned __int128>(table, "64");
}

}  // namespace sim::ptx
