// Guesses which queries are neighbours, so that kernels can take those together.
#pragma once

#include <vector>

#include "kernels/sampling.h"

namespace jaxdeform {

// Queries that form an image: `count` lines of `width` pixels, starting at query `start`.
struct Lines {
  int64_t start, count, width;
};

// A window has a query for each pixel of its output. A warp or an encoder has one for each row.
inline bool QueriesArePixels(const Sampling& problem, const AnyMap& map) {
  const auto* levels = std::get_if<Levels>(&map);
  return problem.rank > 1 &&
         (problem.queries == problem.rows || std::holds_alternative<Window>(map) ||
          (levels && levels->first_query));
}

// The images whose pixels the queries are thought to be, in order and without overlap. A wrong
// guess costs a little time. It reads a level table, if the map has one.
inline std::vector<Lines> ImagesOfQueries(const Sampling& problem, const AnyMap& map,
                                          int64_t batch) {
  const auto all_queries = [&](int64_t width) {
    return std::vector<Lines>{{0, problem.queries / width, width}};
  };
  const int last = problem.rank - 1;
  if (last == 0) return {};
  if (const auto* window = std::get_if<Window>(&map)) {
    return all_queries(window->output[last].value());
  }
  if (problem.queries != problem.rows) return {};
  if (const auto* pixels = std::get_if<Pixels>(&map)) return all_queries(pixels->size[last]);

  std::vector<Lines> images;
  VisitRank(problem.rank, [&](auto rank) {
    for (int64_t n = 0, covered = 0; n < problem.samples; ++n) {
      const auto site = std::get<Levels>(map).SiteOf<rank>(batch, n);
      int64_t lines = 1;
      for (int axis = 0; axis < rank - 1; ++axis) lines *= site.size[axis];
      if (site.start < covered || lines == 0) continue;
      images.push_back({site.start, lines, site.size[rank - 1]});
      covered = site.start + lines * site.size[rank - 1];
    }
  });
  return images;
}

}  // namespace jaxdeform
