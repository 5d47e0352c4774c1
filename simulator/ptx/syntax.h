// The syntax tree of a PTX module.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "base.h"

namespace sim::ptx {

enum class Space { kGeneric, kRegister, kGlobal, kShared, kLocal, kParameter };

struct Type {
  enum Kind { kUnsigned, kSigned, kFloat, kPredicate };

  Kind kind = kUnsigned;
  u32 bits = 32;

  u32 bytes() const { return bits / 8; }
  bool is_wide() const { return bits == 64; }
  bool operator==(const Type&) const = default;
};

// The type or state space of this name, which has no leading dot.
std::optional<Type> type_named(std::string_view name);
std::optional<Space> space_named(std::string_view name);

// The bits of a literal that is used as this type.
u64 literal_bits(const std::string& text, Type type);

struct Operand {
  // A group is `{a, b}`, `(a, b)` or `a|b`. An address is `[text + offset]`.
  enum Kind { kName, kLiteral, kGroup, kAddress };

  Kind kind = kName;
  std::string text;
  bool negated = false;
  s64 offset = 0;
  std::vector<Operand> parts;

  // The members of a group, or else the operand alone.
  std::vector<Operand> members() const { return kind == kGroup ? parts : std::vector{*this}; }
};

struct Variable {
  Space space = Space::kRegister;
  Type type;
  std::string name;
  bool is_numbered = false;  // `%r<9>` declares every register whose name is `%r` and a number
  u64 bytes = 0;             // 0 for `name[]`, which is dynamic shared memory
  u64 alignment = 1;
  std::vector<u8> initial;
};

struct Statement {
  enum Kind { kInstruction, kLabel, kDeclaration, kOpenScope, kCloseScope };

  Kind kind = kInstruction;
  u32 line = 0;
  std::string name;  // the label, or the opcode with all its modifiers
  std::optional<Operand> guard;
  std::vector<Operand> operands;
  std::vector<Variable> variables;
};

struct Function {
  std::string name;
  std::vector<Variable> results;
  std::vector<Variable> parameters;
  std::vector<Statement> body;
  u32 max_threads = 1024;
};

struct Module {
  std::string target;  // such as "sm_86"
  std::vector<Variable> variables;
  std::vector<Function> functions;

  const Function* find(std::string_view name) const;
};

Module parse(std::string_view text);

}  // namespace sim::ptx
