// Where a coordinate lands on a map: the rows it reads, and the share of each.
//
// Written once for all backends. The policy M supplies the numbers: `Real` and an unsigned `Index`
// are scalars on a GPU and vectors on a CPU, with `Floor`, `ToIndex` and `ToReal` between them.
// Indices wrap, so one unsigned comparison checks both ends of an axis.
#pragma once

#include "kernels/numbers.h"

namespace jaxdeform {

// The row of a corner that reads nothing. Kernels take it for a row of zeros.
constexpr int32_t kNoRow = -1;

// A (y, x) pair, or the two coordinates of a sample in the order in which they are stored.
template <typename T>
struct Pair {
  T first = T(), second = T();
};

// The map that a sample reads: `height` x `width` rows from `start` on.
template <typename Index>
struct Map {
  Index start, height, width;
};

template <typename M, int kCorners>
struct Footprint {
  typename M::Index row[kCorners];
  typename M::Real share[kCorners];  // NaN if a coordinate is.
  Pair<typename M::Real> fraction;   // Of a bilinear sample, within its cell.
};

template <typename M>
JD_INLINE typename M::Real Splat(double value) {
  return static_cast<typename M::Scalar>(value) - typename M::Real{};
}

// NaN gives `low`, so the result can always become an index.
template <typename Real>
JD_INLINE Real Clamp(Real x, Real low, Real high) {
  x = x > low ? x : low;
  return x < high ? x : high;
}

// The four pixels around `origin + position`. Keeping the whole pixels apart keeps the fraction
// exact on a wide map.
template <typename M>
JD_INLINE Footprint<M, 4> Bilinear(Pair<typename M::Real> position, Pair<typename M::Index> origin,
                                   Map<typename M::Index> map) {
  using Real = typename M::Real;
  using Index = typename M::Index;
  const Real far = Splat<M>(1 << 30), one = Splat<M>(1);  // No map's side reaches 2^30.
  const Real y = Clamp(position.first, -far, far), x = Clamp(position.second, -far, far);
  const Real floor_y = M::Floor(y), floor_x = M::Floor(x);
  const Real down = position.first == position.first ? y - floor_y : position.first;
  const Real right = position.second == position.second ? x - floor_x : position.second;
  const Index top = origin.first + M::ToIndex(floor_y), left = origin.second + M::ToIndex(floor_x);
  const Index upper = map.start + top * map.width + left, lower = upper + map.width;
  const Index none = ~Index{};
  const auto has_top = top < map.height, has_bottom = top + 1u < map.height;
  const auto has_left = left < map.width, has_right = left + 1u < map.width;
  return {{(has_top & has_left) ? upper : none, (has_top & has_right) ? upper + 1u : none,
           (has_bottom & has_left) ? lower : none, (has_bottom & has_right) ? lower + 1u : none},
          {(one - down) * (one - right), (one - down) * right, down * (one - right), down * right},
          {down, right}};
}

// The derivatives along (y, x) of the bilinear interpolant between four corner values.
template <typename Real>
JD_INLINE Pair<Real> BilinearSlope(Pair<Real> fraction, const Real (&corner)[4]) {
  const Real twist = (corner[3] - corner[2]) - (corner[1] - corner[0]);
  return {corner[2] - corner[0] + fraction.second * twist,
          corner[1] - corner[0] + fraction.first * twist};
}

// The one pixel (y, x), moved back to the far border if it is past it. Where `defined` is false,
// nothing is read and the share is NaN.
template <typename M, typename Mask>
JD_INLINE Footprint<M, 1> Pixel(Pair<typename M::Index> pixel, Map<typename M::Index> map,
                                Mask defined) {
  using Index = typename M::Index;
  const Index y = pixel.first < map.height ? pixel.first : map.height - 1u;
  const Index x = pixel.second < map.width ? pixel.second : map.width - 1u;
  return {{defined ? map.start + y * map.width + x : ~Index{}},
          {defined ? Splat<M>(1) : Splat<M>(__builtin_nan(""))},
          {}};
}

}  // namespace jaxdeform
