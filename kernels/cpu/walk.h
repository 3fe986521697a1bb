// The order in which a thread takes its queries.
//
// Where the queries are the pixels of a map, each reads near its own place. Taken row by row, the
// rows that they need again on the next line leave the cache first, if the map is wide. So a wide
// map goes in vertical strips.
#pragma once

#include <vector>

#include "kernels/sampling.h"

namespace jaxdeform::cpu {

// The queries [begin, end) of one example.
struct Span {
  int64_t begin, end;
};

// The maps whose pixels the queries are thought to be. A wrong guess costs a little time.
template <typename Sampler, typename F>
void ForEachMapOfQueries(const Sampling& problem, const Sampler& sampler, int64_t batch, F f) {
  if constexpr (std::is_base_of_v<GridSampler, Sampler>) {
    f(Map<int64_t>{0, problem.queries / sampler.output_width, sampler.output_width});
  } else if constexpr (std::is_base_of_v<LevelSampler, Sampler>) {
    if (problem.queries != problem.rows) return;  // An encoder has a query for each key.
    for (int64_t n = 0; n < problem.samples; ++n) {
      const Map<uint32_t> map = sampler.SiteOf(batch, n).map;
      f(Map<int64_t>{map.start, map.height, map.width});
    }
  }
}

// Spans that cover each query of `own` once, whatever the maps are.
template <typename Sampler>
std::vector<Span> Walk(const Sampling& problem, const Sampler& sampler, int64_t batch, Span own,
                       int64_t strip_width) {
  std::vector<Span> spans;
  const auto add = [&](int64_t begin, int64_t end) {
    const Span span = {Max(begin, own.begin), Min(end, own.end)};
    if (span.begin < span.end) spans.push_back(span);
  };
  int64_t covered = 0;
  ForEachMapOfQueries(problem, sampler, batch, [&](Map<int64_t> map) {
    if (map.start < covered || map.width <= 2 * strip_width) return;
    add(covered, map.start);
    covered = map.start + map.height * map.width;
    for (int64_t left = 0; left < map.width; left += strip_width) {
      const int64_t right = Min(left + strip_width, map.width);
      for (int64_t row = map.start; row < covered; row += map.width) add(row + left, row + right);
    }
  });
  add(covered, problem.queries);
  return spans;
}

}  // namespace jaxdeform::cpu
