// Directed rounding, by the host's own rounding modes.
#pragma once

#include <cfenv>

#include "decoder.h"

namespace gpu_count {

// Takes the modifier that names a rounding mode, if there is one.
inline Action Rounded(Decoder& d, Action action) {
  const int mode = d.Choose({"RM", "RP", "RZ", "FLOOR", "CEIL", "TRUNC"}, -1);
  if (mode < 0) return action;
  return [=](Warp& warp, Mask lanes) {
    std::fesetround(std::array{FE_DOWNWARD, FE_UPWARD, FE_TOWARDZERO}[mode % 3]);
    action(warp, lanes);
    std::fesetround(FE_TONEAREST);
  };
}

}  // namespace gpu_count
