// Resolves each lane's memory access, checks its bounds and alignment, and counts its traffic.
#pragma once

#include "operands.h"

namespace gpu_count {

struct Access {
  enum Space { kGlobal, kShared, kLocal };
  // A coherent load bypasses L1. An increment updates a word once for all lanes that address it.
  enum Kind { kLoad, kCoherentLoad, kStore, kAtomic, kIncrement };

  // The host's pointer for each of `lanes`.
  std::array<char*, kLanes> Resolve(Warp& warp, Mask lanes) const;

  Space space;
  Kind kind;
  int bytes;
  Operand address;
};

}  // namespace gpu_count
