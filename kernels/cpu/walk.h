// The walk: the order in which a thread visits its queries.
//
// If the queries are the pixels of an image, each one samples near its position, and the next line
// of queries reads many of the same rows. In a wide image those rows would be evicted before they
// are reused, so a wide image is traversed in vertical strips.
#pragma once

#include <vector>

#include "kernels/cpu/folded.h"

namespace jaxdeform::cpu {

// The queries [begin, end) of one example.
struct Span {
  int64_t begin, end;
};

// Whether a sorted list of queries is non-empty and has no gaps.
inline bool AreConsecutive(const std::vector<int64_t>& queries) {
  return !queries.empty() && queries.back() - queries.front() + 1 == int64_t(queries.size());
}

// Returns the queries at positions [steps.begin, steps.end) of the walk. For any map, the whole
// walk visits each query exactly once.
std::vector<Span> Walk(const Folded& problem, const AnyMap& map, int64_t batch, Span steps,
                       int64_t strip_width);

}  // namespace jaxdeform::cpu
