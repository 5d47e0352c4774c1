// The names of PTX's types and state spaces, and its literals.
#include "ptx/syntax.h"

#include <bit>
#include <map>

namespace sim::ptx {

std::optional<Type> type_named(std::string_view name) {
  // A 16-bit float, or a pair of them, is moved about as plain bits.
  static const auto& types = *new std::map<std::string_view, Type>{
      {"b8", {Type::kUnsigned, 8}},    {"u8", {Type::kUnsigned, 8}},      {"s8", {Type::kSigned, 8}},
      {"b16", {Type::kUnsigned, 16}},  {"u16", {Type::kUnsigned, 16}},    {"s16", {Type::kSigned, 16}},
      {"b32", {Type::kUnsigned, 32}},  {"u32", {Type::kUnsigned, 32}},    {"s32", {Type::kSigned, 32}},
      {"b64", {Type::kUnsigned, 64}},  {"u64", {Type::kUnsigned, 64}},    {"s64", {Type::kSigned, 64}},
      {"f16", {Type::kUnsigned, 16}},  {"f16x2", {Type::kUnsigned, 32}},  {"f32", {Type::kFloat, 32}},
      {"bf16", {Type::kUnsigned, 16}}, {"bf16x2", {Type::kUnsigned, 32}}, {"f64", {Type::kFloat, 64}},
      {"pred", {Type::kPredicate, 1}},
  };
  auto found = types.find(name);
  if (found == types.end()) return std::nullopt;
  return found->second;
}

std::optional<Space> space_named(std::string_view name) {
  if (name == "reg") return Space::kRegister;
  if (name == "global" || name == "const") return Space::kGlobal;
  if (name == "shared" || name == "shared::cta") return Space::kShared;
  if (name == "local") return Space::kLocal;
  if (name == "param" || name == "param::entry" || name == "param::func") return Space::kParameter;
  return std::nullopt;
}

u64 literal_bits(const std::string& text, Type type) {
  char* end = nullptr;
  u64 bits = 0;
  if (text.starts_with("0f") || text.starts_with("0F") || text.starts_with("0d") || text.starts_with("0D")) {
    bits = std::strtoull(text.c_str() + 2, &end, 16);
  } else if (type.kind == Type::kFloat) {
    double value = std::strtod(text.c_str(), &end);
    bits = type.is_wide() ? std::bit_cast<u64>(value) : std::bit_cast<u32>(float(value));
  } else {
    bits = std::strtoull(text.c_str(), &end, 0);
  }
  if (*end == 'U') ++end;
  if (*end) throw Fault("the literal " + text + " is not known");
  return type.kind == Type::kPredicate ? bits != 0 : bits;
}

const Function* Module::find(std::string_view name) const {
  for (const Function& function : functions) {
    if (function.name == name) return &function;
  }
  return nullptr;
}

}  // namespace sim::ptx
