#include "ptx/table.h"

#include <cfenv>

#include "ptx/numbers.h"

namespace sim::ptx {
namespace {

// "a{,.b}.{c,d}" stands for a.c, a.d, a.b.c and a.b.d.
std::vector<std::string> expand(const std::string& pattern) {
  size_t open = pattern.find('{');
  if (open == pattern.npos) return {pattern};
  size_t close = pattern.find('}', open);
  std::vector<std::string> opcodes;
  for (const std::string& choice : split(pattern.substr(open + 1, close - open - 1), ',')) {
    for (const std::string& rest : expand(pattern.substr(close + 1))) {
      opcodes.push_back(pattern.substr(0, open) + choice + rest);
    }
  }
  return opcodes;
}

int rounding_mode(const Decoder& decoder) {
  if (decoder.has("rz")) return FE_TOWARDZERO;
  if (decoder.has("rm")) return FE_DOWNWARD;
  if (decoder.has("rp")) return FE_UPWARD;
  return FE_TONEAREST;
}

void set_rounding(const Step& step, Warp&, u32) { std::fesetround(step.value); }

const Handler kFlush = lanewise([](float a) { return flush_subnormal(a); });
const Handler kSaturate = lanewise([](float a) { return a > 0 ? std::min(a, 1.0f) : 0.0f; });

}  // namespace

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> words(1);
  for (char character : text) {
    if (character == separator) {
      words.emplace_back();
    } else {
      words.back() += character;
    }
  }
  return words;
}

Slot read_input(Decoder& decoder, const Operand& operand, Type type) {
  Slot slot = decoder.read(operand, type);
  return type == kF32 && decoder.has("ftz") ? decoder.compute(kFlush, kF32, {slot}) : slot;
}

void decode_lanewise(Decoder& decoder, Handler run, const std::vector<Type>& types) {
  decoder.expect_operands(types.size());
  std::vector<Slot> inputs;
  for (size_t i = 1; i < types.size(); ++i) inputs.push_back(read_input(decoder, decoder.operand(i), types[i]));
  Slot result = decoder.write(decoder.operand(0), types[0]);
  int rounding = types[0].kind == Type::kFloat ? rounding_mode(decoder) : FE_TONEAREST;
  if (rounding != FE_TONEAREST) decoder.emit(set_rounding, {}, {}).value = rounding;
  decoder.emit(run, {result}, inputs);
  if (rounding != FE_TONEAREST) decoder.emit(set_rounding, {}, {}).value = FE_TONEAREST;
  if (types[0] == kF32 && decoder.has("ftz")) decoder.emit(kFlush, {result}, {result});
  if (types[0] == kF32 && decoder.has("sat")) decoder.emit(kSaturate, {result}, {result});
}

void Table::add_handler(const std::string& opcodes, Handler run, const Type* types, size_t count) {
  std::vector<Type> signature(types, types + count);
  add_decoder(opcodes, [=](Decoder& decoder) { decode_lanewise(decoder, run, signature); });
}

void Table::add_decoder(const std::string& opcodes, Decode decode) {
  for (const std::string& opcode : expand(opcodes)) {
    if (!opcodes_.emplace(opcode, decode).second) throw Fault("the instruction table has " + opcode + " twice");
  }
}

void Table::add_family(const std::string& word, Decode decode) { families_.emplace(word, std::move(decode)); }

const Table::Decode& Table::find(const std::string& opcode) const {
  if (auto found = opcodes_.find(opcode); found != opcodes_.end()) return found->second;
  if (auto found = families_.find(opcode.substr(0, opcode.find('.'))); found != families_.end()) return found->second;
  throw Fault("the instruction is not known");
}

const Table& instruction_table() {
  static const Table& table = *[] {
    Table* filled = new Table;
    add_bit_instructions(*filled);
    add_comparison_instructions(*filled);
    add_control_instructions(*filled);
    add_conversion_instructions(*filled);
    add_float_instructions(*filled);
    add_integer_instructions(*filled);
    add_matrix_instructions(*filled);
    add_memory_instructions(*filled);
    add_warp_instructions(*filled);
    return filled;
  }();
  return table;
}

}  // namespace sim::ptx
