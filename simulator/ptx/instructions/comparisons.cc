// `setp`, which compares two numbers, and may combine the outcome with a predicate.
#include "ptx/numbers.h"
#include "ptx/table.h"

namespace sim::ptx {
namespace {

Handler combination(const Decoder& decoder) {
  if (decoder.has("and")) return lanewise([](bool a, bool b) { return bool(a & b); });
  if (decoder.has("or")) return lanewise([](bool a, bool b) { return bool(a | b); });
  if (decoder.has("xor")) return lanewise([](bool a, bool b) { return a != b; });
  return nullptr;
}

// In `p|q`, the second result is the opposite outcome. But for a pair of 16-bit floats it is that of the high halves.
void decode_comparison(Decoder& decoder, Handler compare, Type type) {
  Handler combine = combination(decoder);
  decoder.expect_operands(combine ? 4 : 3);
  std::vector<Operand> targets = decoder.operand(0).members();
  std::vector<Slot> inputs{read_input(decoder, decoder.operand(1), type),
                           read_input(decoder, decoder.operand(2), type)};
  if (!combine && targets.size() == 1) {
    decoder.emit(compare, {decoder.write(targets[0], kPredicate)}, inputs);
    return;
  }
  std::vector<Slot> outcomes{decoder.compute(compare, kPredicate, inputs)};
  if (decoder.has("f16x2") || decoder.has("bf16x2")) {
    for (Slot& input : inputs) input = decoder.compute(lanewise([](u32 a) { return a >> 16; }), kU32, {input});
    outcomes.push_back(decoder.compute(compare, kPredicate, inputs));
  } else {
    outcomes.push_back(decoder.compute(lanewise([](bool a) { return !a; }), kPredicate, {outcomes[0]}));
  }
  if (combine) {
    Slot other = decoder.read(decoder.operand(3), kPredicate);
    for (Slot& outcome : outcomes) outcome = decoder.compute(combine, kPredicate, {outcome, other});
  }
  for (size_t i = 0; i < targets.size(); ++i) {
    decoder.emit(lanewise([](bool a) { return a; }), {decoder.write(targets[i], kPredicate)}, {outcomes.at(i)});
  }
}

void add_handler(Table& table, const std::string& relations, const std::string& types, Handler compare, Type type) {
  table.add_decoder("setp." + relations + "{,.and,.or,.xor}" + types,
                    [=](Decoder& decoder) { decode_comparison(decoder, compare, type); });
}

template <class T>
void add_integers(Table& table, const std::string& types) {
  constexpr Type type = type_of<T>();
  add_handler(table, "eq", types, lanewise([](T a, T b) { return a == b; }), type);
  add_handler(table, "ne", types, lanewise([](T a, T b) { return a != b; }), type);
  add_handler(table, "{lt,lo}", types, lanewise([](T a, T b) { return a < b; }), type);
  add_handler(table, "{le,ls}", types, lanewise([](T a, T b) { return a <= b; }), type);
  add_handler(table, "{gt,hi}", types, lanewise([](T a, T b) { return a > b; }), type);
  add_handler(table, "{ge,hs}", types, lanewise([](T a, T b) { return a >= b; }), type);
}

template <class T>
T itself(T a) {
  return a;
}

// An ordered comparison is false if either number is NaN. One whose name ends in `u` is then true.
template <class T, auto value>
void add_floats(Table& table, const std::string& types) {
  constexpr Type type = type_of<T>();
  auto add = [&](const char* relation, auto compare) { add_handler(table, relation, types, lanewise(compare), type); };
  add("eq", [](T a, T b) { return value(a) == value(b); });
  add("ne", [](T a, T b) { return value(a) < value(b) || value(a) > value(b); });
  add("lt", [](T a, T b) { return value(a) < value(b); });
  add("le", [](T a, T b) { return value(a) <= value(b); });
  add("gt", [](T a, T b) { return value(a) > value(b); });
  add("ge", [](T a, T b) { return value(a) >= value(b); });
  add("equ", [](T a, T b) { return !(value(a) < value(b) || value(a) > value(b)); });
  add("neu", [](T a, T b) { return value(a) != value(b); });
  add("ltu", [](T a, T b) { return !(value(a) >= value(b)); });
  add("leu", [](T a, T b) { return !(value(a) > value(b)); });
  add("gtu", [](T a, T b) { return !(value(a) <= value(b)); });
  add("geu", [](T a, T b) { return !(value(a) < value(b)); });
  add("num", [](T a, T b) { return !std::isunordered(value(a), value(b)); });
  add("nan", [](T a, T b) { return std::isunordered(value(a), value(b)); });
}

}  // namespace

void add_comparison_instructions(Table& table) {
  add_integers<u16>(table, ".{b16,u16}");
  add_integers<u32>(table, ".{b32,u32}");
  add_integers<u64>(table, ".{b64,u64}");
  add_integers<s16>(table, ".s16");
  add_integers<s32>(table, ".s32");
  add_integers<s64>(table, ".s64");
  add_floats<float, itself<float>>(table, "{,.ftz}.f32");
  add_floats<double, itself<double>>(table, ".f64");
  add_floats<u32, Float16::widen>(table, ".f16{,x2}");
  add_floats<u32, BFloat16::widen>(table, ".bf16{,x2}");
}

}  // namespace sim::ptx
