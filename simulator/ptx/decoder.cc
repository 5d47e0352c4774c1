#include "ptx/decoder.h"

#include <algorithm>

#include "ptx/table.h"

namespace sim::ptx {
namespace {

// No label in PTX can have this name.
const char* const kEndOfFunction = "end of function";

using Place = const ThreadPlace&;
const auto& kSpecialRegisters = *new std::map<std::string, u32 (*)(Place)>{
    {"%tid.x", [](Place at) { return at.thread % at.block[0]; }},
    {"%tid.y", [](Place at) { return at.thread / at.block[0] % at.block[1]; }},
    {"%tid.z", [](Place at) { return at.thread / at.block[0] / at.block[1]; }},
    {"%ntid.x", [](Place at) { return at.block[0]; }},
    {"%ntid.y", [](Place at) { return at.block[1]; }},
    {"%ntid.z", [](Place at) { return at.block[2]; }},
    {"%ctaid.x", [](Place at) { return at.block_index[0]; }},
    {"%ctaid.y", [](Place at) { return at.block_index[1]; }},
    {"%ctaid.z", [](Place at) { return at.block_index[2]; }},
    {"%nctaid.x", [](Place at) { return at.grid[0]; }},
    {"%nctaid.y", [](Place at) { return at.grid[1]; }},
    {"%nctaid.z", [](Place at) { return at.grid[2]; }},
    {"%laneid", [](Place at) { return at.thread % kLanes; }},
    {"%warpid", [](Place at) { return at.thread / kLanes; }},
    {"%lanemask_eq", [](Place at) { return 1u << at.thread % kLanes; }},
    {"%lanemask_lt", [](Place at) { return (1u << at.thread % kLanes) - 1; }},
    {"%lanemask_le", [](Place at) { return (2u << at.thread % kLanes) - 1; }},
    {"%lanemask_gt", [](Place at) { return ~((2u << at.thread % kLanes) - 1); }},
    {"%lanemask_ge", [](Place at) { return ~((1u << at.thread % kLanes) - 1); }},
};

// Takes room for a variable at the end of a state space, and returns its address.
u64 append(u32& size, const Variable& variable) {
  u64 address = round_up(size, variable.alignment);
  size = address + variable.bytes;
  return address;
}

}  // namespace

std::vector<Range> parameter_layout(const Function& kernel) {
  std::vector<Range> layout;
  u32 size = 0;
  for (const Variable& parameter : kernel.parameters) {
    u64 begin = append(size, parameter);
    layout.push_back({begin, size});
  }
  return layout;
}

Program decode(const Module& module, const Function& kernel, const std::map<std::string, Range>& globals) {
  return Decoder(module, globals).decode(kernel);
}

Program Decoder::decode(const Function& kernel) {
  program_.name = kernel.name;
  scopes_.emplace_back();  // for the module's variables, which are declared at their first use
  Scope parameters;
  std::vector<Range> layout = parameter_layout(kernel);
  for (size_t i = 0; i < layout.size(); ++i) {
    parameters.symbols[kernel.parameters[i].name] = {Space::kParameter, kernel.parameters[i].type, layout[i].begin};
  }
  try {
    decode_body(kernel, std::move(parameters));
  } catch (const Fault& fault) {
    throw Fault("in the kernel " + kernel.name + ", line " + std::to_string(statement_->line) + " of the PTX (" +
                statement_->name + "): " + fault.what());
  }
  program_.steps.push_back({.flow = Flow::kExit});
  program_.shared_bytes = round_up(program_.shared_bytes, 128);
  program_.local_bytes = round_up(program_.local_bytes, 16);
  program_.has_barriers = std::ranges::count(program_.steps, Flow::kBarrier, &Step::flow) > 0;
  allocate_registers(program_, is_wide_);
  return std::move(program_);
}

void Decoder::decode_body(const Function& function, Scope parameters) {
  if (std::ranges::count(call_stack_, &function)) throw Fault("recursion is not simulated");
  call_stack_.push_back(&function);
  scopes_.push_back(std::move(parameters));
  for (const Statement& statement : function.body) {
    statement_ = &statement;
    switch (statement.kind) {
      case Statement::kInstruction:
        decode_instruction(statement);
        break;
      case Statement::kLabel:
        scopes_.back().labels[statement.name] = program_.steps.size();
        break;
      case Statement::kDeclaration:
        for (const Variable& variable : statement.variables) {
          if (variable.is_numbered) {
            scopes_.back().numbered_registers[variable.name] = variable.type;
          } else {
            scopes_.back().symbols[variable.name] = declare(variable);
          }
        }
        break;
      case Statement::kOpenScope:
        scopes_.emplace_back();
        break;
      case Statement::kCloseScope:
        close_scope();
        break;
    }
  }
  scopes_.back().labels[kEndOfFunction] = program_.steps.size();
  close_scope();
  call_stack_.pop_back();
}

void Decoder::decode_instruction(const Statement& statement) {
  guard_ = statement.guard ? look_up(statement.guard->text).place : kNoSlot;
  instruction_table().find(statement.name)(*this);
  for (const Widening& widening : widenings_) {
    bool is_signed = widening.type.kind == Type::kSigned;
    Handler extend = is_signed ? lanewise([](s32 a) { return s64(a); }) : lanewise([](u32 a) { return u64(a); });
    emit(extend, {widening.target}, {widening.source});
  }
  widenings_.clear();
}

void Decoder::close_scope() {
  Scope scope = std::move(scopes_.back());
  scopes_.pop_back();
  for (const auto& [step, label] : scope.branches) {
    if (scope.labels.contains(label)) {
      program_.steps[step].value = scope.labels[label];
    } else if (scopes_.size() > 1) {
      scopes_.back().branches.emplace_back(step, label);
    } else {
      throw Fault("the label " + label + " is not defined");
    }
  }
}

Decoder::Symbol Decoder::declare(const Variable& variable) {
  switch (variable.space) {
    case Space::kRegister:
      return {Space::kRegister, variable.type, temporary(variable.type)};
    case Space::kShared:
      if (variable.bytes == 0) return {.space = Space::kShared, .is_dynamic_shared = true};
      return {Space::kShared, variable.type, append(program_.shared_bytes, variable)};
    case Space::kGlobal:
      if (!globals_.contains(variable.name)) throw Fault("the variable " + variable.name + " has no memory");
      return {Space::kGlobal, variable.type, globals_.at(variable.name).begin};
    default:  // The arguments of a call are kept in local memory too.
      return {Space::kLocal, variable.type, append(program_.local_bytes, variable)};
  }
}

Decoder::Symbol Decoder::look_up(const std::string& name) {
  std::string stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    if (auto found = scope->symbols.find(name); found != scope->symbols.end()) return found->second;
    if (auto found = scope->numbered_registers.find(stem); found != scope->numbered_registers.end() && stem != name) {
      return scope->symbols[name] = {Space::kRegister, found->second, temporary(found->second)};
    }
  }
  if (kSpecialRegisters.contains(name)) {
    return scopes_.front().symbols[name] = {Space::kRegister, kU32, special_register(kSpecialRegisters.at(name))};
  }
  for (const Variable& variable : module_.variables) {
    if (variable.name == name) return scopes_.front().symbols[name] = declare(variable);
  }
  throw Fault("the name " + name + " is not known");
}

Slot Decoder::special_register(u32 (*value)(Place)) {
  for (const SpecialRegister& special : program_.special_registers) {
    if (special.value == value) return special.slot;
  }
  program_.special_registers.push_back({temporary(kU32), value});
  return program_.special_registers.back().slot;
}

const Operand& Decoder::operand(size_t index) const {
  if (index >= operands().size()) throw Fault("an operand is missing");
  return operands()[index];
}

void Decoder::expect_operands(size_t count) const {
  if (operands().size() != count) throw Fault("only the form with " + std::to_string(count) + " operands is known");
}

std::vector<std::string> Decoder::modifiers() const {
  std::vector<std::string> words = split(statement_->name, '.');
  words.erase(words.begin());
  return words;
}

bool Decoder::has(std::string_view modifier) const { return std::ranges::count(modifiers(), modifier) > 0; }

bool Decoder::is_predicate(const Operand& operand) {
  return operand.kind == Operand::kName && look_up(operand.text).type == kPredicate;
}

Slot Decoder::resized(Slot slot, Type type) {
  if (is_wide_[slot] == type.is_wide()) return slot;
  if (type.is_wide()) return compute(lanewise([](u32 a) { return u64(a); }), type, {slot});
  return compute(lanewise([](u64 a) { return u32(a); }), type, {slot});
}

Slot Decoder::read(const Operand& operand, Type type) {
  if (operand.kind == Operand::kLiteral) return constant(literal_bits(operand.text, type), type);
  if (operand.kind != Operand::kName) throw Fault("an operand must be a register, a variable or a literal");
  Symbol symbol = look_up(operand.text);
  if (symbol.is_dynamic_shared)
    return resized(special_register([](Place at) { return at.dynamic_shared_start; }), type);
  if (symbol.space != Space::kRegister) return constant(symbol.place, type);
  if (operand.negated) return compute(lanewise([](bool a) { return !a; }), type, {Slot(symbol.place)});
  return resized(symbol.place, type);
}

Slot Decoder::write(const Operand& operand, Type type) {
  if (operand.text == "_") return temporary(type);
  if (operand.kind != Operand::kName) throw Fault("a result must go to a register");
  Symbol symbol = look_up(operand.text);
  if (symbol.space != Space::kRegister || symbol.type.bits < type.bits) {
    throw Fault("the result does not fit " + operand.text);
  }
  if (symbol.type.is_wide() == type.is_wide()) return symbol.place;
  widenings_.push_back({Slot(symbol.place), temporary(type), type});
  return widenings_.back().source;
}

Address Decoder::address(const Operand& operand, Space space) {
  if (operand.kind != Operand::kAddress) throw Fault("an operand must be an address");
  if (std::isdigit(u8(operand.text[0])))
    return {space, constant(literal_bits(operand.text, kU64), kU64), operand.offset};
  Symbol symbol = look_up(operand.text);
  if (symbol.space != Space::kRegister) space = symbol.space;
  return {space, read({.text = operand.text}, kU64), operand.offset};
}

Slot Decoder::constant(u64 bits, Type type) {
  auto [entry, is_new] = constants_.try_emplace({bits, type.is_wide()});
  if (is_new) {
    entry->second = temporary(type);
    program_.constants.push_back({entry->second, type.is_wide(), bits});
  }
  return entry->second;
}

Slot Decoder::temporary(Type type) {
  is_wide_.push_back(type.is_wide());
  return is_wide_.size() - 1;
}

Slot Decoder::carry_flag() {
  if (carry_ == kNoSlot) carry_ = temporary(kPredicate);
  return carry_;
}

Step& Decoder::emit(Handler run, const std::vector<Slot>& outputs, const std::vector<Slot>& inputs) {
  Step step;
  if (outputs.size() + inputs.size() > step.slots.size()) throw Fault("there are too many operands");
  step.run = run;
  step.guard = guard_;
  step.guard_is_negated = statement_->guard && statement_->guard->negated;
  step.line = statement_->line;
  step.outputs = outputs.size();
  step.slot_count = outputs.size() + inputs.size();
  std::ranges::copy(outputs, step.slots.begin());
  std::ranges::copy(inputs, step.slots.begin() + outputs.size());
  return program_.steps.emplace_back(step);
}

Slot Decoder::compute(Handler run, Type result, const std::vector<Slot>& inputs) {
  return emit(run, {temporary(result)}, inputs).slots[0];
}

void Decoder::emit_branch(const std::string& label) {
  scopes_.back().branches.emplace_back(program_.steps.size(), label);
  emit(nullptr, {}, {}).flow = Flow::kBranch;
}

void Decoder::emit_return() { emit_branch(kEndOfFunction); }

void Decoder::emit_call(const std::string& name, const std::vector<Operand>& results,
                        const std::vector<Operand>& arguments) {
  const Function* function = module_.find(name);
  if (!function) throw Fault("the function " + name + " is not defined");
  if (guard_ != kNoSlot) throw Fault("a call with a guard is not simulated");
  if (results.size() != function->results.size() || arguments.size() != function->parameters.size()) {
    throw Fault("the call does not match the function " + name);
  }
  Scope parameters;
  for (size_t i = 0; i < results.size(); ++i) parameters.symbols[function->results[i].name] = look_up(results[i].text);
  for (size_t i = 0; i < arguments.size(); ++i) {
    parameters.symbols[function->parameters[i].name] = look_up(arguments[i].text);
  }
  decode_body(*function, std::move(parameters));
}

}  // namespace sim::ptx
