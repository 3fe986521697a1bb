// Folds a problem's heads into its queries and rows, which leaves one head.
//
// Data [S, H, D] can be viewed as [S * H, D], and the samples of Q queries in H heads as those of Q
// * H queries. A tile's operands are then contiguous in memory. This is faster than going one head
// at a time if rows are shorter than a cache line, or are read too rarely to be worth packing.
#pragma once

#include <memory>

#include "kernels/cpu/memory.h"
#include "kernels/sampling.h"

namespace jaxdeform::cpu {

// Query q and row s of head h become query q * folds + h and row s * folds + h.
struct Folded : Sampling {
  // Whether there are heads to fold, the layout allows it, and the folded indices fit in int32.
  static bool IsPossible(const Sampling& problem);

  // Folds only if that is `wanted` and possible. It reads the mask, if the problem has one.
  Folded(const Sampling& problem, bool wanted);

  int64_t folds = 1;

 private:
  std::shared_ptr<Buffer<uint8_t>> mask_;
};

}  // namespace jaxdeform::cpu
