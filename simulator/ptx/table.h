// The instruction table, which maps each opcode to the way that it is decoded. The files in instructions/ fill it.
//
// Most instructions compute one result in each lane, and take one line:
//
//     table.add("sub.{s32,u32}", [](u32 a, u32 b) { return a - b; });
//
// Braces list alternatives, as in the shell. The function's types are those of the operands.
#pragma once

#include <unordered_map>
#include <utility>

#include "ptx/decoder.h"
#include "ptx/warp.h"

namespace sim::ptx {

template <class T>
constexpr Type type_of() {
  if (std::is_same_v<T, bool>) return kPredicate;
  if (std::is_floating_point_v<T>) return {Type::kFloat, 8 * sizeof(T)};
  return {std::is_signed_v<T> ? Type::kSigned : Type::kUnsigned, 8 * sizeof(T)};
}

// Makes a handler of a function on one lane's values.
template <class Function, class Call = decltype(&Function::operator())>
struct Lanewise;

template <class Function, class Result, class... Inputs>
struct Lanewise<Function, Result (Function::*)(Inputs...) const> {
  static constexpr std::array<Type, 1 + sizeof...(Inputs)> kTypes{type_of<Result>(), type_of<Inputs>()...};

  [[gnu::flatten]] static void run(const Step& step, Warp& warp, u32 lanes) {
    apply(step, warp, lanes, std::index_sequence_for<Inputs...>());
  }

  // Computing the idle lanes too lets the compiler use vector instructions. So the function must never trap.
  template <size_t... index>
  static void apply(const Step& step, Warp& warp, u32 lanes, std::index_sequence<index...>) {
    alignas(64) Bits<Result> results[kLanes];
    for (u32 lane = 0; lane < kLanes; ++lane) {
      results[lane] =
          to_bits(Function()(from_bits<Inputs>(warp.lanes_of<Bits<Inputs>>(step.slots[1 + index])[lane])...));
    }
    warp.write(step.slots[0], results, lanes);
  }
};

template <class Function>
Handler lanewise(Function) {
  return Lanewise<Function>::run;
}

// Decodes an instruction that has one result. It applies `.ftz`, `.sat`, `.rz`, `.rm` and `.rp` to 32-bit floats,
// and the last three to 64-bit floats too. `types` has the result's type and then those of the inputs.
void decode_lanewise(Decoder& decoder, Handler run, const std::vector<Type>& types);

// Reads an input, and applies `.ftz` to it.
Slot read_input(Decoder& decoder, const Operand& operand, Type type);

class Table {
 public:
  using Decode = std::function<void(Decoder&)>;

  // Adds an instruction that computes one result in each lane.
  template <class Function>
  void add(const std::string& opcodes, Function) {
    using Entry = Lanewise<Function>;
    add_handler(opcodes, Entry::run, Entry::kTypes.data(), Entry::kTypes.size());
  }

  // Adds an instruction that emits its own steps.
  void add_decoder(const std::string& opcodes, Decode decode);

  // Adds every opcode that begins with this word. `decode` must refuse the modifiers that it does not know.
  void add_family(const std::string& word, Decode decode);

  const Decode& find(const std::string& opcode) const;

 private:
  void add_handler(const std::string& opcodes, Handler run, const Type* types, size_t count);

  std::unordered_map<std::string, Decode> opcodes_;
  std::unordered_map<std::string, Decode> families_;
};

const Table& instruction_table();

std::vector<std::string> split(const std::string& text, char separator);

void add_bit_instructions(Table& table);
void add_comparison_instructions(Table& table);
void add_control_instructions(Table& table);
void add_conversion_instructions(Table& table);
void add_float_instructions(Table& table);
void add_integer_instructions(Table& table);
void add_matrix_instructions(Table& table);
void add_memory_instructions(Table& table);
void add_warp_instructions(Table& table);

}  // namespace sim::ptx
