#include "kernels/cpu/walk.h"

#include "kernels/query_images.h"

namespace jaxdeform::cpu {

std::vector<Span> Walk(const Folded& problem, const AnyMap& map, int64_t batch, Span steps,
                       int64_t strip_width) {
  std::vector<Span> spans;
  int64_t step = 0;
  // Appends `lines` runs of `length` queries, `stride` apart, as far as they fall within `steps`.
  const auto take = [&](int64_t first, int64_t length, int64_t lines, int64_t stride) {
    const int64_t end = Min(steps.end - step, lines * length);
    for (int64_t i = Max(steps.begin - step, 0); i < end;) {
      const int64_t query = first + i / length * stride + i % length;
      const int64_t count = Min(length - i % length, end - i);
      spans.push_back({query, query + count});
      i += count;
    }
    step += lines * length;
  };
  Sampling unfolded = problem;
  unfolded.queries /= problem.folds;
  unfolded.rows /= problem.folds;
  for (const Lines& image : ImagesOfQueries(unfolded, map, batch)) {
    const int64_t start = image.start * problem.folds, width = image.width * problem.folds;
    if (width <= 2 * strip_width) continue;
    take(step, start - step, 1, 0);
    for (int64_t left = 0; left < width; left += strip_width) {
      take(start + left, Min(strip_width, width - left), image.count, width);
    }
  }
  take(step, problem.queries - step, 1, 0);
  return spans;
}

}  // namespace jaxdeform::cpu
