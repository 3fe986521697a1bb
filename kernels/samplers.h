// The samplers that the ops use. `VisitSampler` calls f with the one that a coordinate map asks
// for.
#pragma once

#include <variant>

#include "kernels/sampler.h"

namespace jaxdeform {

using AnyMap = std::variant<Levels, Window, Pixels, Indices>;
struct IndexSampler : Sampler<1, Image, Nearest, Zeros, int32_t> {};

template <typename F>
void VisitRank(int rank, F f) {
  if (rank == 1) return f(std::integral_constant<int, 1>{});
  if (rank == 2) return f(std::integral_constant<int, 2>{});
  return f(std::integral_constant<int, 3>{});
}

template <typename F>
void VisitSampler(const Levels& map, F f) {
  VisitRank(map.rank, [&](auto rank) {
    constexpr int kRank = decltype(rank)::value;
    switch (map.rule) {
      case Levels::kInterpolated:
        return f(Sampler<kRank, NormalizedLevels, Linear, Zeros>{{map}});
      case Levels::kDiscrete:
      case Levels::kRounded:
        return f(Sampler<kRank, RoundedLevels, Nearest, Border>{{map}});
      case Levels::kIntegers:
        return f(Sampler<kRank, Levels, Nearest, Border, int32_t>{map});
    }
  });
}

template <typename F>
void VisitSampler(const Window& map, F f) {
  VisitRank(map.rank,
            [&](auto rank) { f(Sampler<decltype(rank)::value, Window, Linear, Zeros>{map}); });
}

template <typename F>
void VisitSampler(const Pixels& map, F f) {
  VisitRank(map.rank, [&](auto rank) {
    constexpr int kRank = decltype(rank)::value;
    switch (map.method) {
      case Method::kNearest:
        return f(Sampler<kRank, Image, Nearest, AnyPadding>{map, {map.padding}});
      case Method::kLinear:
        return f(Sampler<kRank, Image, Linear, AnyPadding>{map, {map.padding}});
      case Method::kCubic:
      case Method::kBSpline:
        return f(Sampler<kRank, Image, Cubic, AnyPadding>{
            map, {map.padding}, {{}, map.method == Method::kBSpline}});
    }
  });
}

template <typename F>
void VisitSampler(const Indices& map, F f) {
  f(IndexSampler{{map}});
}

template <typename F>
void VisitSampler(const AnyMap& any, F f) {
  std::visit([&](const auto& map) { VisitSampler(map, f); }, any);
}

inline int CornersOf(const AnyMap& map) {
  int corners = 0;
  VisitSampler(map, [&](const auto& sampler) { corners = sampler.kCorners; });
  return corners;
}

}  // namespace jaxdeform
