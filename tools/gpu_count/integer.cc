// Integer arithmetic. The uniform datapath's instructions (prefix U) share these definitions.
#include <algorithm>

#include "decoder.h"

namespace gpu_count {
namespace {

using U32 = uint32_t;
using U64 = uint64_t;

// A negated addend is its complement plus one, and that one counts towards the carry.
struct Addend {
  explicit Addend(Operand given) : plain(given), one(given.negated) {
    flip = given.negated || given.inverted ? ~U32{0} : 0;
    plain.negated = plain.inverted = false;
  }
  U64 operator()(U32 bits) const { return U64{bits ^ flip} + one; }

  Operand plain;
  U32 flip, one;
};

// The carry-in predicate of an .X instruction, or constant false for any other.
Operand CarryIn(Decoder& d, bool extended) {
  if (extended) return d.In<bool>();
  Operand never;
  never.index = kTrue;
  never.inverted = true;
  return never;
}

void WriteSum(Warp& warp, Mask lanes, const Operand& to, const Operand& carry,
              const Lanes<U64>& sums) {
  Write<U32>(warp, to, lanes, Apply<U32>([](U64 x) { return x; }, sums));
  if (carry.index == kTrue) return;
  Write<bool>(warp, carry, lanes, Apply<bool>([](U64 x) { return x >> 32; }, sums));
}

// The lesser or greater of two words.
struct Extremum {
  explicit Extremum(Decoder& d) : bias(d.Has("U32") ? 0 : 1u << 31), rectified(d.Has("RELU")) {}
  U32 operator()(U32 a, U32 b, bool least) const {
    const U32 chosen = ((a ^ bias) < (b ^ bias)) == least ? a : b;
    return rectified && int32_t(chosen) < 0 ? 0 : chosen;
  }

  U32 bias;
  bool rectified;
};

}  // namespace

INSTRUCTION(Add, "VIADD") {
  return d.Map<U32, U32, U32>([](U32 a, U32 b) { return a + b; });
}

INSTRUCTION(AddThree, "IADD3 UIADD3") {
  const bool extended = d.Has("X");
  const Operand to = d.Out<U32>(), carry = d.OptionalPredicate(), second = d.OptionalPredicate();
  const Addend a(d.In<U32>()), b(d.In<U32>()), c(d.In<U32>());
  const Operand p = CarryIn(d, extended), q = CarryIn(d, extended);
  return [=](Warp& warp, Mask lanes) {
    const auto add = [&](U32 x, U32 y, U32 z, U32 p, U32 q) { return a(x) + b(y) + c(z) + p + q; };
    const auto sums =
        Apply<U64>(add, Read<U32>(warp, a.plain), Read<U32>(warp, b.plain),
                   Read<U32>(warp, c.plain), Read<bool>(warp, p), Read<bool>(warp, q));
    WriteSum(warp, lanes, to, carry, sums);
    if (second.index == kTrue) return;
    Write<bool>(warp, second, lanes, Apply<bool>([](U64 x) { return x >> 33; }, sums));
  };
}

INSTRUCTION(MultiplyAdd, "IMAD UIMAD") {
  d.Ignore({"MOV", "SHL", "IADD"});  // Aliases that the listing uses for special operands.
  const bool is_signed = !d.Has("U32"), extended = d.Has("X");
  const bool wide = d.Has("WIDE"), high = d.Has("HI");
  if (!wide && !high) {
    if (!extended) return d.Map<U32, U32, U32, U32>([](U32 a, U32 b, U32 c) { return a * b + c; });
    return d.Map<U32, U32, U32, U32, bool>(
        [](U32 a, U32 b, U32 c, U32 p) { return a * b + c + p; });
  }
  const Operand to = d.Out<U32>(), carry = d.OptionalPredicate();
  const Operand a = d.In<U32>(), b = d.In<U32>(), c = d.In<U64>(), p = CarryIn(d, extended);
  Require(carry.index == kTrue || !c.negated, "unknown carry of a negated addend");
  return [=](Warp& warp, Mask lanes) {
    const auto multiply = [&](U32 x, U32 y, U32 p) {
      return (is_signed ? U64(int64_t{int32_t(x)} * int32_t(y)) : U64{x} * y) + p;
    };
    const auto addends = Read<U64>(warp, c);
    const auto products =
        Apply<U64>(multiply, Read<U32>(warp, a), Read<U32>(warp, b), Read<bool>(warp, p));
    const auto sums = Apply<U64>(std::plus(), products, addends);
    if (wide) Write<U64>(warp, to, lanes, sums);
    if (high) Write<U32>(warp, to, lanes, Apply<U32>([](U64 x) { return x >> 32; }, sums));
    if (carry.index != kTrue)
      Write<bool>(warp, carry, lanes, Apply<bool>(std::less(), sums, addends));
  };
}

// (a << shift) + b. With .HI it is the high word of the shifted pair of `upper` and a.
INSTRUCTION(ShiftAdd, "LEA ULEA") {
  const bool high = d.Has("HI"), extended = d.Has("X"), sign_extends = d.Has("SX32");
  const Operand to = d.Out<U32>(), carry = d.OptionalPredicate();
  const Addend a(d.In<U32>()), b(d.In<U32>());
  const Operand upper = high && !sign_extends ? d.In<U32>() : a.plain;
  const int shift = d.Integer();
  const Operand p = CarryIn(d, extended);
  return [=](Warp& warp, Mask lanes) {
    const auto add = [&](U32 low, U32 top, U32 y, U32 p) {
      const U64 pair = sign_extends ? U64(int32_t(low)) : U64{top} << 32 | low;
      return a(pair << shift >> (high ? 32 : 0)) + b(y) + p;
    };
    WriteSum(warp, lanes, to, carry,
             Apply<U64>(add, Read<U32>(warp, a.plain), Read<U32>(warp, upper),
                        Read<U32>(warp, b.plain), Read<bool>(warp, p)));
  };
}

INSTRUCTION(Absolute, "IABS") {
  return d.Map<U32, U32>([](U32 a) { return int32_t(a) < 0 ? -a : a; });
}

INSTRUCTION(MinMax, "VIMNMX") { return d.Map<U32, U32, U32, bool>(Extremum(d)); }

INSTRUCTION(MinMaxOfThree, "VIMNMX3") {
  return d.Map<U32, U32, U32, U32, bool>(
      [f = Extremum(d)](U32 a, U32 b, U32 c, bool least) { return f(f(a, b, least), c, least); });
}

INSTRUCTION(MinMaxOfSum, "VIADDMNMX") {
  return d.Map<U32, U32, U32, U32, bool>(
      [f = Extremum(d)](U32 a, U32 b, U32 c, bool least) { return f(a + b, c, least); });
}

// With .EX the operands are the high words of a 64-bit comparison. If they are equal, the result is
// that of the low words' comparison.
INSTRUCTION(CompareIntegers, "ISETP UISETP") {
  const int relation = Relation(d), combination = Combination(d);
  const U32 bias = d.Has("U32") ? 0 : 1u << 31;
  const bool extended = d.Has("EX");
  const Operand to = d.Out<bool>(), to_not = d.Out<bool>(), a = d.In<U32>(), b = d.In<U32>();
  const Setter set = {combination, to, to_not, d.In<bool>()};
  const Operand low = CarryIn(d, extended);
  return [=](Warp& warp, Mask lanes) {
    const auto compare = [&](U32 x, U32 y, U32 low) {
      const U32 if_equal = extended ? low : relation >> 1 & 1;
      return x == y ? if_equal : (x ^ bias) < (y ^ bias) ? relation & 1 : relation >> 2 & 1;
    };
    set(warp, lanes,
        Apply<bool>(compare, Read<U32>(warp, a), Read<U32>(warp, b), Read<bool>(warp, low)));
  };
}

}  // namespace gpu_count
