#include "kernels/cpu/folded.h"

#include <utility>

namespace jaxdeform::cpu {

bool Folded::IsPossible(const Sampling& problem) {
  const int64_t indices = Max(problem.rows, problem.batch * problem.queries) * problem.heads;
  return problem.heads > 1 && !problem.layout.heads_last && indices <= INT32_MAX;
}

Folded::Folded(const Sampling& problem, bool wanted) : Sampling(problem) {
  if (!wanted || !IsPossible(problem)) return;
  std::swap(folds, heads);
  queries *= folds;
  rows *= folds;
  by_folds_ = Divisor(folds);
}

}  // namespace jaxdeform::cpu
