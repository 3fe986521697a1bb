#include "kernels/cpu/folded.h"

#include <algorithm>

namespace jaxdeform::cpu {

bool Folded::IsPossible(const Sampling& problem) {
  const int64_t indices = Max(problem.rows, problem.batch * problem.queries) * problem.heads;
  return problem.heads > 1 && !problem.layout.heads_last && indices <= INT32_MAX;
}

Folded::Folded(const Sampling& problem, bool wanted) : Sampling(problem) {
  if (!wanted || !IsPossible(problem)) return;
  if (mask) {
    mask_ = std::make_shared<Buffer<uint8_t>>();
    mask = {mask_->Reserve(mask.size * heads), mask.dtype, mask.size * heads};
    for (int64_t query = 0; query < batch * queries; ++query) {
      std::fill_n(mask_->data() + query * heads, heads, problem.IsLive(query));
    }
  }
  std::swap(folds, heads);
  queries *= folds;
  rows *= folds;
}

}  // namespace jaxdeform::cpu
