// Conversions between number formats.
#include <limits>

#include "decoder.h"
#include "halves.h"
#include "rounding.h"

namespace gpu_count {
namespace {

// Consumes the modifier that names an integer type, and calls f with a value of that type.
template <typename F>
Action WithInteger(Decoder& d, F f) {
  switch (d.Choose({"S32", "U32", "S64", "U64"}, 0)) {
    case 0:
      return f(int32_t{});
    case 1:
      return f(uint32_t{});
    case 2:
      return f(int64_t{});
    default:
      return f(uint64_t{});
  }
}

template <typename F>
Action WithFloat(Decoder& d, F f) {
  return Rounded(d, d.Choose({"F32", "F64"}, 0) ? f(double{}) : f(float{}));
}

}  // namespace

INSTRUCTION(IntegerToFloat, "I2F I2FP") {
  return WithFloat(d, [&]<typename To>(To) {
    return WithInteger(
        d, [&]<typename From>(From) { return d.Map<To, From>([](From x) { return To(x); }); });
  });
}

// The conversion saturates. NaN gives zero from float to a 32-bit integer, and otherwise a value
// with only the top bit set.
INSTRUCTION(FloatToInteger, "F2I") {
  d.Ignore({"NTZ"});
  const bool flushes = d.Has("FTZ");
  return WithFloat(d, [&]<typename From>(From) {
    return WithInteger(d, [&]<typename To>(To) {
      return d.Map<To, From>([=](From x) {
        using Limits = std::numeric_limits<To>;
        if (x != x)
          return sizeof(From) + sizeof(To) == 8 ? To{0} : To(To{1} << (8 * sizeof(To) - 1));
        const double whole = std::nearbyint(flushes ? Flush(x) : x);
        constexpr double kPastMost = 2.0 * (Limits::max() / 2 + 1);
        return whole >= kPastMost      ? Limits::max()
               : whole < Limits::min() ? Limits::min()
                                       : To(whole);
      });
    });
  });
}

INSTRUCTION(RoundToWhole, "FRND") {
  return WithFloat(
      d, [&]<typename T>(T) { return d.Map<T, T>([](T x) { return std::nearbyint(x); }); });
}

INSTRUCTION(FloatToFloat, "F2F") {
  enum { kHalf, kBrain, kFloat, kDouble };
  const int to = d.Choose({"F16", "BF16", "F32", "F64"}),
            from = d.Choose({"F16", "BF16", "F32", "F64"});
  const auto narrow = [=](double x) { return Narrow(x, to == kBrain); };
  const auto same = [](auto x) { return x; };
  if (to < kFloat && from == kFloat) return d.Map<uint32_t, float>(narrow);
  if (to < kFloat && from == kDouble) return d.Map<uint32_t, double>(narrow);
  if (to == kFloat && from == kDouble) return Rounded(d, d.Map<float, double>(same));
  Require(to == kDouble && from == kFloat, "unknown conversion");
  return d.Map<double, float>(same);
}

INSTRUCTION(PackHalves, "F2FP") {
  const bool is_brain = d.Choose({"F16", "BF16"});
  d.Choose({"F32"});
  d.Choose({"PACK_AB"});
  return d.Map<uint32_t, float, float>(
      [=](float high, float low) { return Narrow(high, is_brain) << 16 | Narrow(low, is_brain); });
}

}  // namespace gpu_count
