// Directed rounding, implemented with the host's rounding modes.
#pragma once

#include <cfenv>

#include "decoder.h"

namespace gpu_count {

// Consumes the rounding-mode modifier, if there is one, and makes `action` run in that mode.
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
