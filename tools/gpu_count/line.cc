#include "line.h"

#include <sstream>
#include <stdexcept>

namespace gpu_count {
namespace {

std::vector<std::string> Split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

bool Strip(std::string& text, const std::string& part) {
  const size_t at = text.find(part);
  if (at != text.npos) text.erase(at, part.size());
  return at != text.npos;
}

// Parses a name such as R12: returns n for `prefix` + n, `last` for `prefix` + `letter` (as in RZ),
// and -1 for anything else.
int Number(const std::string& text, const std::string& prefix, char letter, int last) {
  if (!text.starts_with(prefix) || text.size() == prefix.size()) return -1;
  const std::string rest = text.substr(prefix.size());
  if (rest == std::string(1, letter)) return last;
  return rest.find_first_not_of("0123456789") == rest.npos ? std::stoi(rest) : -1;
}

bool IsInteger(const std::string& text) {
  return text.starts_with("0x") || text.starts_with("-0x");
}

void ParseAddress(const std::string& text, Operand& operand) {
  const size_t open = text.rfind('[');
  for (std::string term : Split(text.substr(open + 1, text.rfind(']') - open - 1), '+')) {
    operand.wide |= Strip(term, ".64");
    if (IsInteger(term)) {
      operand.value = std::stoll(term, nullptr, 16);
    } else if (const int uniform = Number(term, "UR", 'Z', 63); uniform >= 0) {
      operand.uniform = kFirstUniform + uniform;
    } else if ((operand.index = Number(term, "R", 'Z', kZero)) < 0) {
      throw std::runtime_error("unknown term in an address: " + term);
    }
  }
}

Operand ParseOperand(std::string text, uint64_t encoding) {
  Operand operand;
  Strip(text, ".reuse");  // Only a hint to the register cache.
  operand.text = text;
  if (IsInteger(text)) {
    operand.kind = Operand::kInteger;
    operand.value = std::stoll(text, nullptr, 16);
    return operand;
  }
  if (const char first = text[text[0] == '-' || text[0] == '+'];
      std::isdigit(first) || text.ends_with("INF") || text.ends_with("NAN")) {
    operand.kind = Operand::kFloat;
    operand.value = encoding >> 32;  // The text does not give a NaN's bits.
    return operand;
  }
  operand.negated = text[0] == '-' && Strip(text, "-");
  operand.inverted = Strip(text, "~") || Strip(text, "!");
  operand.absolute = Strip(text, "|") && Strip(text, "|");
  const size_t bracket = text.rfind(']');
  if (const size_t dot = text.find('.', bracket == text.npos ? 0 : bracket); dot != text.npos) {
    operand.suffix = text.substr(dot + 1);
    text.resize(dot);
  }
  const auto is = [&](Operand::Kind kind, int number, int first) {
    if (number >= 0) operand.kind = kind, operand.index = first + number;
    return number >= 0;
  };
  if (bracket != text.npos) {
    operand.kind = text.starts_with("c[") ? Operand::kConstant : Operand::kAddress;
    if (operand.kind == Operand::kConstant) operand.bank = std::stoi(text.substr(2), nullptr, 16);
    ParseAddress(text, operand);
  } else {
    is(Operand::kRegister, Number(text, "R", 'Z', kZero), 0) ||
        is(Operand::kRegister, Number(text, "UR", 'Z', 63), kFirstUniform) ||
        is(Operand::kPredicate, Number(text, "P", 'T', kTrue), 0) ||
        is(Operand::kPredicate, Number(text, "UP", 'T', kTrue), kFirstUniformPredicate);
  }
  return operand;
}

}  // namespace

Line Parse(const std::string& text) {
  std::istringstream words(text);
  uint64_t encoding;
  std::string word;
  words >> std::hex >> encoding >> word;
  Line line;
  line.guard = ParseOperand(word[0] == '@' ? word.substr(1) : "PT", encoding);
  if (word[0] == '@') words >> word;
  line.modifiers = Split(word, '.');
  line.opcode = line.modifiers.front();
  line.modifiers.erase(line.modifiers.begin());
  while (words >> word) {
    Strip(word, ",");
    if (word.empty()) continue;
    const Operand operand = ParseOperand(word, encoding);
    // A pair of 16-bit floats is listed as two operands, and encoded as one.
    const bool is_second_half = operand.kind == Operand::kFloat && !line.operands.empty() &&
                                line.operands.back().kind == Operand::kFloat;
    if (!is_second_half) line.operands.push_back(operand);
  }
  return line;
}

}  // namespace gpu_count
