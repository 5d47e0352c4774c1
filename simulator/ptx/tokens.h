// Splits PTX into tokens. A token is a word with any dots in it, a quoted string, or one punctuation mark.
#pragma once

#include <algorithm>
#include <cctype>
#include <string_view>

#include "base.h"

namespace sim::ptx {

class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { advance(); }

  // The next token, which is empty at the end.
  std::string_view peek() const { return next_; }
  u32 line() const { return line_; }

  std::string take() {
    if (next_.empty()) fail("the text ends too early");
    std::string token(next_);
    advance();
    return token;
  }

  // Takes the next token if it is this one.
  bool accept(std::string_view token) {
    if (next_ != token) return false;
    advance();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail("expected " + std::string(token) + " but found " + std::string(next_));
  }

  void skip_line() {
    skip_to("\n");
    advance();
  }

  [[noreturn]] void fail(const std::string& reason) const {
    throw Fault("line " + std::to_string(line_) + " of the PTX: " + reason);
  }

 private:
  void skip(size_t count) {
    line_ += std::count(rest_.begin(), rest_.begin() + count, '\n');
    rest_.remove_prefix(count);
  }

  void skip_to(std::string_view end) {
    size_t found = rest_.find(end);
    skip(found == rest_.npos ? rest_.size() : found + end.size());
  }

  void skip_blanks() {
    while (!rest_.empty()) {
      if (std::isspace(u8(rest_[0]))) {
        skip(1);
      } else if (rest_.starts_with("//")) {
        skip_to("\n");
      } else if (rest_.starts_with("/*")) {
        skip_to("*/");
      } else {
        return;
      }
    }
  }

  size_t word_length() const {
    size_t length = 0;
    while (length < rest_.size()) {
      char next = rest_[length];
      if (std::isalnum(u8(next)) || next == '_' || next == '$' || next == '%' || next == '.') {
        length += 1;
      } else if (rest_.substr(length, 2) == "::") {
        length += 2;
      } else {
        break;
      }
    }
    return length;
  }

  void advance() {
    skip_blanks();
    size_t length = rest_.starts_with('"') ? rest_.find('"', 1) + 1 : word_length();
    next_ = rest_.substr(0, std::max<size_t>(length, 1));
    rest_.remove_prefix(next_.size());
  }

  std::string_view rest_;
  std::string_view next_;
  u32 line_ = 1;
};

}  // namespace sim::ptx
