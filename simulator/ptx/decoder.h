// Translates a kernel's statements into steps. The entries of the instruction table call this class.
#pragma once

#include <unordered_map>

#include "ptx/program.h"

namespace sim::ptx {

constexpr Type kPredicate{Type::kPredicate, 1};
constexpr Type kU32{Type::kUnsigned, 32};
constexpr Type kU64{Type::kUnsigned, 64};
constexpr Type kF32{Type::kFloat, 32};

struct Address {
  Space space;
  Slot base;
  s64 offset;
};

class Decoder {
 public:
  Decoder(const Module& module, const std::map<std::string, Range>& globals) : module_(module), globals_(globals) {}

  Program decode(const Function& kernel);

  // The instruction that is being decoded.
  const std::vector<Operand>& operands() const { return statement_->operands; }
  const Operand& operand(size_t index) const;
  void expect_operands(size_t count) const;
  std::vector<std::string> modifiers() const;
  bool has(std::string_view modifier) const;
  bool is_predicate(const Operand& operand);

  // The slots of its operands.
  Slot read(const Operand& operand, Type type);
  Slot write(const Operand& operand, Type type);
  Address address(const Operand& operand, Space space);
  Slot constant(u64 bits, Type type);
  Slot temporary(Type type);
  Slot carry_flag();

  // Appends a step, which has the instruction's guard.
  Step& emit(Handler run, const std::vector<Slot>& outputs, const std::vector<Slot>& inputs);
  // Appends a step whose one result goes to a new temporary register.
  Slot compute(Handler run, Type result, const std::vector<Slot>& inputs);
  void emit_branch(const std::string& label);
  void emit_return();
  // Appends the whole body of the function, whose parameters become other names for the arguments.
  void emit_call(const std::string& name, const std::vector<Operand>& results, const std::vector<Operand>& arguments);

 private:
  struct Symbol {
    Space space = Space::kRegister;
    Type type;
    u64 place = 0;  // a register's slot, or a variable's address in its space
    bool is_dynamic_shared = false;
  };

  struct Scope {
    std::unordered_map<std::string, Symbol> symbols;
    std::unordered_map<std::string, Type> numbered_registers;
    std::unordered_map<std::string, u32> labels;
    std::vector<std::pair<u32, std::string>> branches;  // whose labels have not been looked up
  };

  struct Widening {
    Slot target;
    Slot source;
    Type type;
  };

  void decode_body(const Function& function, Scope parameters);
  void decode_instruction(const Statement& statement);
  void close_scope();
  Symbol declare(const Variable& variable);
  Symbol look_up(const std::string& name);
  Slot special_register(u32 (*value)(const ThreadPlace&));
  Slot resized(Slot slot, Type type);

  const Module& module_;
  const std::map<std::string, Range>& globals_;
  Program program_;
  std::vector<Scope> scopes_;
  std::vector<bool> is_wide_;
  std::map<std::pair<u64, bool>, Slot> constants_;
  std::vector<const Function*> call_stack_;
  const Statement* statement_ = nullptr;
  Slot guard_ = kNoSlot;
  Slot carry_ = kNoSlot;
  std::vector<Widening> widenings_;  // of the instruction's results that go to registers wider than their type
};

}  // namespace sim::ptx
