#include "decoder.h"

#include <algorithm>
#include <map>
#include <sstream>

namespace gpu_count {
namespace {

auto& Definitions() {
  static std::map<std::string, Action (*)(Decoder&)> definitions;
  return definitions;
}

}  // namespace

bool Define(std::string_view opcodes, Action (*definition)(Decoder&)) {
  std::istringstream words{std::string(opcodes)};
  for (std::string opcode; words >> opcode;) Definitions()[opcode] = definition;
  return true;
}

Action Decoder::Decode() {
  const auto found = Definitions().find(line_.opcode);
  Require(found != Definitions().end(), "unknown instruction");
  Action action = found->second(*this);
  if (!line_.modifiers.empty()) throw std::runtime_error("unknown modifier " + line_.modifiers[0]);
  if (!IsDone()) throw std::runtime_error("unknown operand " + Next().text);
  return action;
}

bool Decoder::Has(std::string_view name) { return Choose({name}, -1) == 0; }

int Decoder::Choose(std::initializer_list<std::string_view> names, int otherwise) {
  for (auto modifier = line_.modifiers.begin(); modifier != line_.modifiers.end(); ++modifier) {
    if (const auto name = std::ranges::find(names, *modifier); name != names.end()) {
      line_.modifiers.erase(modifier);
      return name - names.begin();
    }
  }
  Require(otherwise != kRequired, "unknown or missing modifier");
  return otherwise;
}

void Decoder::Ignore(std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) Has(name);
}

Operand Decoder::Next() {
  Require(!IsDone(), "too few operands");
  return line_.operands[taken_++];
}

Operand Decoder::Next(Operand::Kind kind) {
  const Operand operand = Next();
  if (operand.kind == kind && operand.suffix.empty()) return operand;
  throw std::runtime_error("unknown operand " + operand.text);
}

bool Decoder::NextIs(Operand::Kind kind) const {
  return !IsDone() && line_.operands[taken_].kind == kind;
}

Operand Decoder::OptionalPredicate() {
  if (NextIs(Operand::kPredicate)) return Next(Operand::kPredicate);
  Operand always;
  always.kind = Operand::kPredicate;
  always.index = kTrue;
  return always;
}

Operand Decoder::Value(bool is_float) {
  const Operand operand = Next();
  const bool is_known = operand.kind == Operand::kRegister ||
                        operand.kind == (is_float ? Operand::kFloat : Operand::kInteger) ||
                        (operand.kind == Operand::kConstant && operand.index == kZero &&
                         operand.uniform == kUniformZero);
  if (is_known && operand.suffix.empty() && !(is_float ? operand.inverted : operand.absolute)) {
    return operand;
  }
  throw std::runtime_error("unknown operand " + operand.text);
}

void Setter::operator()(Warp& warp, Mask lanes, const Lanes<bool>& outcomes) const {
  Mask holds = 0;
  for (int i = 0; i < kLanes; ++i) holds |= outcomes[i] << i;
  const Mask with = MaskOf(warp, other);
  const auto combine = [&](Mask x) {
    return std::array{x & with, x | with, x ^ with}[combination];
  };
  SetMask(warp, to, lanes, combine(holds));
  SetMask(warp, to_not, lanes, combine(~holds));
}

}  // namespace gpu_count
