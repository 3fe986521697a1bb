// Folds a problem's heads into its queries and rows, which leaves one head.
//
// Data [S, H, D] can be viewed as [S * H, D], and each head of each query as a query of its own. A
// tile's operands are then contiguous in memory. This is faster than going one head at a time if
// rows are shorter than a cache line, or are read too rarely to be worth packing.
#pragma once

#include "kernels/sampling.h"

namespace jaxdeform::cpu {

// Query q and row s of head h become query q * folds + h and row s * folds + h.
struct Folded : Sampling {
  // Whether there are heads to fold, the layout allows it, and the folded indices fit in int32.
  static bool IsPossible(const Sampling& problem);

  // Folds only if that is `wanted` and possible.
  Folded(const Sampling& problem, bool wanted);

  // The mask keeps one element for each unfolded query, which serves all of its heads.
  bool IsLive(int64_t query) const {
    uint32_t head = query;
    return Sampling::IsLive(folds == 1 ? query : by_folds_.Divide(head));
  }

  // Whether each query is a single sample and none is masked, as in the warp of an image.
  bool IsWarp() const { return samples * heads * siblings() == 1 && !mask; }

  int64_t folds = 1;

 private:
  Divisor by_folds_;
};

}  // namespace jaxdeform::cpu
