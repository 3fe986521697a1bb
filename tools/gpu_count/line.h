// One line of nvdisasm's listing, split into its parts.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace gpu_count {

// Uniform registers and predicates are numbered after the ordinary ones.
constexpr int kZero = 255, kFirstUniform = 256, kUniformZero = kFirstUniform + 63;
constexpr int kTrue = 7, kFirstUniformPredicate = 8, kUniformTrue = 15;

struct Operand {
  enum Kind { kRegister, kPredicate, kInteger, kFloat, kConstant, kAddress, kName };

  Kind kind = kName;
  std::string text;
  std::string suffix;  // Such as H0_H0.
  bool negated = false, inverted = false, absolute = false;
  int index = kZero;           // Of the register or predicate, or of an address's base.
  int uniform = kUniformZero;  // An address's second register.
  bool wide = false;           // Whether an address's base is a pair of registers.
  int bank = 0;
  int64_t value = 0;  // An integer, a float's bits, or an address's offset.
};

struct Line {
  Operand guard;
  std::string opcode;
  std::vector<std::string> modifiers;
  std::vector<Operand> operands;
};

// `text` is the low word of the instruction's encoding, and then the instruction.
Line Parse(const std::string& text);

}  // namespace gpu_count
