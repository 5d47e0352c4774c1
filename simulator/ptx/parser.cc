// Builds the syntax tree of a PTX module from its text.
#include "ptx/syntax.h"
#include "ptx/tokens.h"

namespace sim::ptx {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : tokens_(text) {}

  Module module() {
    Module result;
    while (!tokens_.peek().empty()) {
      if (skip_annotation() || accept_any({".visible", ".extern", ".weak"})) continue;
      if (accept_any({".version", ".address_size"})) {
        tokens_.take();
      } else if (tokens_.accept(".target")) {
        result.target = tokens_.take();
        while (tokens_.accept(",")) tokens_.take();
      } else if (accept_any({".entry", ".func"})) {
        Function defined = function();
        if (!defined.body.empty()) result.functions.push_back(std::move(defined));
      } else {
        for (Variable& variable : declaration()) result.variables.push_back(std::move(variable));
      }
    }
    return result;
  }

 private:
  bool accept_any(std::initializer_list<std::string_view> choices) {
    return std::ranges::any_of(choices, [&](std::string_view choice) { return tokens_.accept(choice); });
  }

  // Skips what is only for debuggers and optimisers.
  bool skip_annotation() {
    if (tokens_.peek() == ".loc" || tokens_.peek() == ".file") {
      tokens_.skip_line();
    } else if (tokens_.accept(".pragma")) {
      while (tokens_.take() != ";") continue;
    } else if (tokens_.accept(".section")) {
      while (tokens_.take() != "}") continue;
    } else {
      return false;
    }
    return true;
  }

  std::string signed_word() { return tokens_.accept("-") ? "-" + tokens_.take() : tokens_.take(); }

  u64 integer() { return literal_bits(signed_word(), Type{}); }

  // The state space, alignment and type that come before a variable's name.
  Variable attributes() {
    Variable variable;
    std::string first = tokens_.take();
    std::optional<Space> space = space_named(first.substr(1));
    if (!space) tokens_.fail("the directive " + first + " is not known");
    variable.space = *space;
    bool is_pointer = false;  // whose later attributes describe what it points to
    while (tokens_.peek().starts_with('.')) {
      std::string word = tokens_.take().substr(1);
      if (word == "align") {
        u64 alignment = integer();
        if (!is_pointer) variable.alignment = alignment;
      } else if (word == "ptr") {
        is_pointer = true;
      } else if (type_named(word)) {
        variable.type = *type_named(word);
      } else if (!is_pointer || !space_named(word)) {
        tokens_.fail("the attribute ." + word + " is not known");
      }
    }
    variable.alignment = std::max<u64>(variable.alignment, variable.type.bytes());
    return variable;
  }

  Variable named(Variable variable) {
    variable.name = tokens_.take();
    variable.bytes = variable.type.bytes();
    if (tokens_.accept("<")) {
      variable.is_numbered = true;
      integer();
      tokens_.expect(">");
    }
    while (tokens_.accept("[")) {
      variable.bytes *= tokens_.peek() == "]" ? 0 : integer();
      tokens_.expect("]");
    }
    if (tokens_.accept("=")) initialise(variable);
    return variable;
  }

  void initialise(Variable& variable) {
    bool is_list = tokens_.accept("{");
    do {
      u64 bits = literal_bits(signed_word(), variable.type);
      for (u32 byte = 0; byte < variable.type.bytes(); ++byte) variable.initial.push_back(bits >> 8 * byte);
    } while (is_list && tokens_.accept(","));
    if (is_list) tokens_.expect("}");
    variable.bytes = std::max<u64>(variable.bytes, variable.initial.size());
  }

  std::vector<Variable> declaration() {
    Variable common = attributes();
    std::vector<Variable> variables;
    do {
      variables.push_back(named(common));
    } while (tokens_.accept(","));
    tokens_.expect(";");
    return variables;
  }

  std::vector<Variable> parameters() {
    std::vector<Variable> variables;
    if (!tokens_.accept("(")) return variables;
    while (!tokens_.accept(")")) {
      variables.push_back(named(attributes()));
      tokens_.accept(",");
    }
    return variables;
  }

  // A function that is only declared has an empty body.
  Function function() {
    Function result;
    result.results = parameters();
    result.name = tokens_.take();
    result.parameters = parameters();
    while (tokens_.peek().starts_with('.')) tuning_directive(result);
    if (tokens_.accept(";")) return result;
    int depth = 0;
    do {
      if (skip_annotation()) continue;
      result.body.push_back(statement());
      if (result.body.back().kind == Statement::kOpenScope) ++depth;
      if (result.body.back().kind == Statement::kCloseScope) --depth;
    } while (depth > 0);
    return result;
  }

  void tuning_directive(Function& function) {
    if (accept_any({".maxntid", ".reqntid"})) {
      function.max_threads = integer();
      while (tokens_.accept(",")) function.max_threads *= integer();
    } else if (accept_any({".minnctapersm", ".maxnreg"})) {
      integer();
    } else if (!tokens_.accept(".noreturn") && !skip_annotation()) {
      tokens_.fail("the directive " + std::string(tokens_.peek()) + " is not known");
    }
  }

  Statement statement() {
    Statement result;
    result.line = tokens_.line();
    if (tokens_.accept("{")) {
      result.kind = Statement::kOpenScope;
    } else if (tokens_.accept("}")) {
      result.kind = Statement::kCloseScope;
    } else if (tokens_.peek().starts_with('.')) {
      result.kind = Statement::kDeclaration;
      result.variables = declaration();
    } else {
      if (tokens_.accept("@")) result.guard = operand();
      result.name = tokens_.take();
      if (tokens_.accept(":")) {
        result.kind = Statement::kLabel;
      } else {
        result.operands = operands_until(";");
      }
    }
    return result;
  }

  std::vector<Operand> operands_until(std::string_view end) {
    std::vector<Operand> operands;
    while (!tokens_.accept(end)) {
      if (!operands.empty()) tokens_.expect(",");
      operands.push_back(operand());
    }
    return operands;
  }

  Operand operand() {
    if (tokens_.accept("{")) return {.kind = Operand::kGroup, .parts = operands_until("}")};
    if (tokens_.accept("(")) return {.kind = Operand::kGroup, .parts = operands_until(")")};
    Operand result;
    if (tokens_.accept("[")) {
      result.kind = Operand::kAddress;
      result.text = tokens_.take();
      while (tokens_.accept("+")) result.offset += integer();
      tokens_.expect("]");
      return result;
    }
    result.negated = tokens_.accept("!");
    result.text = signed_word();
    if (result.text[0] == '-' || std::isdigit(u8(result.text[0]))) result.kind = Operand::kLiteral;
    if (tokens_.accept("|")) return {.kind = Operand::kGroup, .parts = {result, operand()}};
    return result;
  }

  Tokens tokens_;
};

}  // namespace

Module parse(std::string_view text) { return Parser(text).module(); }

}  // namespace sim::ptx
