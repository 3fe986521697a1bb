// Floating-point arithmetic.
#include <algorithm>
#include <cfenv>

#include "decoder.h"
#include "halves.h"
#include "rounding.h"

namespace gpu_count {
namespace {

// Takes .FTZ, .SAT and a rounding mode, for an instruction that is `f` of floats.
template <typename... Floats, typename F>
Action Arithmetic(Decoder& d, F f) {
  const bool flushes = d.Has("FTZ"), saturates = d.Has("SAT");
  if (!flushes && !saturates) return Rounded(d, d.Map<float, Floats...>(f));
  return Rounded(d, d.Map<float, Floats...>([=](Floats... x) {
    const float result = flushes ? Flush(f(Flush(x)...)) : f(x...);
    return !saturates ? result : result > 0 ? std::min(result, 1.f) : 0.f;
  }));
}

template <typename T>
Action Compare(Decoder& d) {
  // DSETP.MIN and .MAX say whether to take a, and whether both are NaN.
  const int extremum = d.Choose({"MIN", "MAX"}, -1);
  const int relation = extremum < 0 ? Relation(d) : extremum ? kGreater : kLess;
  const int combination = Combination(d);
  const bool flushes = d.Has("FTZ");
  const Operand to = d.Out<bool>(), second = d.Out<bool>(), a = d.In<T>(), b = d.In<T>();
  const Setter set = {combination, to, second, d.In<bool>()};
  Require(extremum < 0 || (set.other.text == "PT" && combination == 0), "unknown operand");
  return [=](Warp& warp, Mask lanes) {
    const auto xs = Read<T>(warp, a), ys = Read<T>(warp, b);
    const auto compare = [&](T x, T y) {
      if (extremum >= 0 && y != y) return true;
      return flushes ? Holds(relation, Flush(x), Flush(y)) : Holds(relation, x, y);
    };
    set(warp, lanes, Apply<bool>(compare, xs, ys));
    if (extremum < 0) return;
    Write<bool>(warp, second, lanes,
                Apply<bool>([](T x, T y) { return x != x && y != y; }, xs, ys));
  };
}

// An operand of a 16-bit instruction: two halves of a word, either of which may stand for both.
struct Halves {
  Halves(Decoder& d, bool is_brain) : word(d.Next()), is_brain(is_brain) {
    const std::string& suffix = word.suffix;
    Require(word.kind == Operand::kRegister || word.kind == Operand::kFloat, "unknown operand");
    Require(suffix == "" || suffix == "H0_H0" || suffix == "H1_H1", "unknown operand");
    shifts[0] = suffix == "H1_H1" ? 16 : 0;
    shifts[1] = suffix == "H0_H0" ? 0 : 16;
    negated = std::exchange(word.negated, false);
    absolute = std::exchange(word.absolute, false);
  }
  Lanes<float> operator()(const Warp& warp, int half) const {
    const auto widen = [&](uint32_t bits) {
      const float x = Widen(bits >> shifts[half], is_brain), size = absolute ? std::abs(x) : x;
      return negated ? -size : size;
    };
    return Apply<float>(widen, Read<uint32_t>(warp, word));
  }

  Operand word;
  bool is_brain, negated, absolute;
  int shifts[2];
};

// With .F32, the result is the low half's alone, as a float.
template <size_t... kAt, typename F>
Action MapHalves(Decoder& d, F f) {
  d.Ignore({"MMA"});  // Which pipe runs it.
  const bool is_brain = d.Has("BF16_V2"), widens = d.Has("F32");
  const Operand to = d.Out<uint32_t>();
  const std::array from = {(void(kAt), Halves(d, is_brain))...};
  return [=](Warp& warp, Mask lanes) {
    if (widens) return Write<float>(warp, to, lanes, Apply<float>(f, from[kAt](warp, 0)...));
    const auto pack = [&](double low, double high) {
      return Narrow(low, is_brain) | Narrow(high, is_brain) << 16;
    };
    Write<uint32_t>(warp, to, lanes,
                    Apply<uint32_t>(pack, Apply<double>(f, from[kAt](warp, 0)...),
                                    Apply<double>(f, from[kAt](warp, 1)...)));
  };
}

constexpr auto kFused = [](auto a, auto b, auto c) { return std::fma(a, b, c); };

}  // namespace

INSTRUCTION(AddFloats, "FADD") { return Arithmetic<float, float>(d, std::plus()); }
INSTRUCTION(FuseFloats, "FFMA") { return Arithmetic<float, float, float>(d, kFused); }
INSTRUCTION(MultiplyFloats, "FMUL") {
  const float scale = std::ldexp(1.f, d.Choose({"D8", "D4", "D2", "", "M2", "M4", "M8"}, 3) - 3);
  return Arithmetic<float, float>(d, [=](float a, float b) { return a * scale * b; });
}

INSTRUCTION(AddDoubles, "DADD") { return Rounded(d, d.Map<double, double, double>(std::plus())); }
INSTRUCTION(FuseDoubles, "DFMA") {
  return Rounded(d, d.Map<double, double, double, double>(kFused));
}
INSTRUCTION(MultiplyDoubles, "DMUL") {
  return Rounded(d, d.Map<double, double, double>(std::multiplies()));
}

INSTRUCTION(AddHalves, "HADD2") { return MapHalves<0, 1>(d, std::plus<double>()); }
INSTRUCTION(MultiplyHalves, "HMUL2") { return MapHalves<0, 1>(d, std::multiplies<double>()); }
INSTRUCTION(FuseHalves, "HFMA2") {
  return MapHalves<0, 1, 2>(d, [](double a, double b, double c) { return a * b + c; });
}

INSTRUCTION(CompareFloats, "FSETP") { return Compare<float>(d); }
INSTRUCTION(CompareDoubles, "DSETP") { return Compare<double>(d); }

INSTRUCTION(CompareToFloat, "FSET") {
  d.Choose({"BF"});
  d.Choose({"AND"});
  return d.Map<float, float, float, bool>([relation = Relation(d)](float a, float b, bool other) {
    return Holds(relation, a, b) && other;
  });
}

INSTRUCTION(SelectFloat, "FSEL") {
  return d.Map<float, float, float, bool>(
      [](float a, float b, bool first) { return first ? a : b; });
}

// A NaN loses, unless .NAN says that it wins.
INSTRUCTION(MinMaxFloats, "FMNMX") {
  return d.Map<float, float, float, bool>([spreads = d.Has("NAN")](float a, float b, bool least) {
    if (a != a || b != b) return (a != a) == spreads ? a : b;
    return (a == b ? std::signbit(a) : a < b) == least ? a : b;
  });
}

// The hardware's results are approximate, and these are exact. Division corrects either.
INSTRUCTION(Special, "MUFU") {
  if (d.Has("RCP64H")) {
    return d.Map<uint32_t, float>([](float high) {
      const double x = std::bit_cast<double>(uint64_t{std::bit_cast<uint32_t>(high)} << 32);
      return std::bit_cast<uint64_t>(1 / x) >> 32;
    });
  }
  if (d.Has("EX2")) return d.Map<float, float>([](float x) { return Flush(std::exp2(Flush(x))); });
  return d.Map<float, float>([is_root = d.Choose({"RCP", "RSQ"})](float x) {
    return Flush(1 / (is_root ? std::sqrt(Flush(x)) : Flush(x)));
  });
}

// Whether a division needs its slow path, which is right for any operands.
INSTRUCTION(CheckDivision, "FCHK") {
  return d.Map<bool, float, float>([](float a, float b) {
    const auto is_tame = [](float x) { return std::abs(x) > 0x1p-60f && std::abs(x) < 0x1p60f; };
    return !is_tame(a) || !is_tame(b);
  });
}

}  // namespace gpu_count
