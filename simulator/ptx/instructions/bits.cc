// Logic, shifts, bit fields and moves.
#include <algorithm>

#include "ptx/table.h"

namespace sim::ptx {
namespace {

// A shift by the whole width or more leaves only zeros, or copies of the sign.
template <class T>
T shift_left(T a, u32 count) {
  return count < 8 * sizeof(T) ? T(a << count) : T(0);
}

template <class T>
T shift_right(T a, u32 count) {
  constexpr u32 bits = 8 * sizeof(T);
  if constexpr (std::is_signed_v<T>) return T(a >> std::min(count, bits - 1));
  return count < bits ? T(a >> count) : T(0);
}

template <class T>
T extract_field(T a, u32 position, u32 length) {
  using Unsigned = std::make_unsigned_t<T>;
  length &= 0xFF;
  u32 spare = 8 * sizeof(T) - std::min<u32>(length, 8 * sizeof(T));
  return shift_right(T(shift_left(Unsigned(shift_right(a, position & 0xFF)), spare)), spare);
}

template <class T>
T insert_field(T field, T base, u32 position, u32 length) {
  T mask = shift_left(T(~shift_left(T(~T(0)), length & 0xFF)), position & 0xFF);
  return (base & ~mask) | (shift_left(field, position & 0xFF) & mask);
}

template <class T>
T reverse_bits(T a) {
  T reversed = 0;
  for (u32 bit = 0; bit < 8 * sizeof(T); ++bit) reversed = reversed << 1 | (a >> bit & 1);
  return reversed;
}

// Each nibble of the selector picks one of eight bytes. Its top bit asks for copies of that byte's sign.
u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (u32 i = 0; i < 4; ++i) {
    u32 nibble = selector >> 4 * i;
    u32 byte = (nibble & 4 ? high : low) >> 8 * (nibble & 3) & 0xFF;
    result |= (nibble & 8 ? -(byte >> 7) & 0xFF : byte) << 8 * i;
  }
  return result;
}

// Bit 4a + 2b + c of the truth table is the result for the bits a, b and c.
u32 look_up_logic(u32 a, u32 b, u32 c, u32 truth_table) {
  u32 result = 0;
  for (u32 row = 0; row < 8; ++row) {
    result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c) & -(truth_table >> row & 1);
  }
  return result;
}

u64 joined(u32 low, u32 high) { return u64(high) << 32 | low; }

template <class T>
void add_logic(Table& table, const std::string& bits) {
  using Signed = std::make_signed_t<T>;
  table.add("and.b" + bits, [](T a, T b) { return T(a & b); });
  table.add("or.b" + bits, [](T a, T b) { return T(a | b); });
  table.add("xor.b" + bits, [](T a, T b) { return T(a ^ b); });
  table.add("not.b" + bits, [](T a) { return T(~a); });
  table.add("shl.b" + bits, [](T a, u32 count) { return shift_left(a, count); });
  table.add("shr.{b,u}" + bits, [](T a, u32 count) { return shift_right(a, count); });
  table.add("shr.s" + bits, [](Signed a, u32 count) { return shift_right(a, count); });
  table.add("selp.{b,u,s}" + bits, [](T a, T b, bool first) { return first ? a : b; });
  table.add("mov.{u,s}" + bits, [](T a) { return a; });
  if constexpr (sizeof(T) >= 4) {
    table.add("popc.b" + bits, [](T a) { return u32(std::popcount(a)); });
    table.add("clz.b" + bits, [](T a) { return u32(std::countl_zero(a)); });
    table.add("bfind.u" + bits, [](T a) { return u32(std::bit_width(a) - 1); });
    table.add("bfind.shiftamt.u" + bits, [](T a) { return a ? u32(std::countl_zero(a)) : ~0u; });
    table.add("brev.b" + bits, [](T a) { return reverse_bits(a); });
    table.add("bfe.u" + bits, [](T a, u32 position, u32 length) { return extract_field(a, position, length); });
    table.add("bfe.s" + bits, [](Signed a, u32 position, u32 length) { return extract_field(a, position, length); });
    table.add("bfi.b" + bits, [](T a, T b, u32 position, u32 length) { return insert_field(a, b, position, length); });
  }
}

// A move can also pack a group of registers into one, or unpack one into a group. The first member is the lowest.
template <class T>
void decode_move(Decoder& decoder) {
  constexpr Type type = type_of<T>();
  decoder.expect_operands(2);
  std::vector<Operand> targets = decoder.operand(0).members();
  std::vector<Operand> sources = decoder.operand(1).members();
  Type part{Type::kUnsigned, u32(type.bits / std::max(targets.size(), sources.size()))};
  if (part == type) {
    Slot source = decoder.read(sources[0], type);
    decoder.emit(lanewise([](T a) { return a; }), {decoder.write(targets[0], type)}, {source});
    return;
  }
  Slot mask = decoder.constant((u64(1) << part.bits) - 1, kU32);
  if (targets.size() > 1) {
    Handler extract = lanewise([](T whole, u32 mask, u32 position) { return u32(whole >> position) & mask; });
    Slot whole = decoder.read(sources[0], type);
    for (size_t i = 0; i < targets.size(); ++i) {
      decoder.emit(extract, {decoder.write(targets[i], part)}, {whole, mask, decoder.constant(i * part.bits, kU32)});
    }
    return;
  }
  Handler insert = lanewise([](T whole, u32 a, u32 mask, u32 position) { return T(whole | T(a & mask) << position); });
  Slot whole = decoder.constant(0, type);
  for (size_t i = 0; i < sources.size(); ++i) {
    Slot source = decoder.read(sources[i], part);
    Slot result = i + 1 < sources.size() ? decoder.temporary(type) : decoder.write(targets[0], type);
    decoder.emit(insert, {result}, {whole, source, mask, decoder.constant(i * part.bits, kU32)});
    whole = result;
  }
}

}  // namespace

void add_bit_instructions(Table& table) {
  add_logic<u16>(table, "16");
  add_logic<u32>(table, "32");
  add_logic<u64>(table, "64");
  table.add_decoder("mov.b16", decode_move<u16>);
  table.add_decoder("mov.b32", decode_move<u32>);
  table.add_decoder("mov.b64", decode_move<u64>);
  table.add("mov.pred", [](bool a) { return a; });
  table.add("not.pred", [](bool a) { return !a; });
  table.add("and.pred", [](bool a, bool b) { return bool(a & b); });
  table.add("or.pred", [](bool a, bool b) { return bool(a | b); });
  table.add("xor.pred", [](bool a, bool b) { return a != b; });
  table.add("prmt.b32", [](u32 a, u32 b, u32 selector) { return permute_bytes(a, b, selector); });
  table.add("lop3.b32", [](u32 a, u32 b, u32 c, u32 truth_table) { return look_up_logic(a, b, c, truth_table); });
  table.add("shf.l.wrap.b32", [](u32 a, u32 b, u32 count) { return u32(joined(a, b) << (count & 31) >> 32); });
  table.add("shf.r.wrap.b32", [](u32 a, u32 b, u32 count) { return u32(joined(a, b) >> (count & 31)); });
  table.add("shf.l.clamp.b32", [](u32 a, u32 b, u32 count) { return u32(joined(a, b) << std::min(count, 32u) >> 32); });
  table.add("shf.r.clamp.b32", [](u32 a, u32 b, u32 count) { return u32(joined(a, b) >> std::min(count, 32u)); });
}

}  // namespace sim::ptx
