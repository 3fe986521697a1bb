// Where each lane's access lands. It is checked for bounds and alignment, and counted.
#pragma once

#include "operands.h"

namespace gpu_count {

struct Access {
  enum Space { kGlobal, kShared, kLocal };
  // A coherent load goes past L1. An increment adds to a word once, for all lanes that name it.
  enum Kind { kLoad, kCoherentLoad, kStore, kAtomic, kIncrement };

  // The host's pointer for each of `lanes`.
  std::array<char*, kLanes> Resolve(Warp& warp, Mask lanes) const;

  Space space;
  Kind kind;
  int bytes;
  Operand address;
};

}  // namespace gpu_count
