// Basic types and helpers for sampling, shared by all backends.
//
// The template parameter M supplies the arithmetic: the types `Real` and unsigned `Index`, which
// are scalars on a GPU and SIMD vectors on a CPU, and `Floor`, `ToIndex`, `ToReal` and `Any`. A
// negative index wraps to a large one, so a single unsigned comparison checks both ends of an axis.
#pragma once

#include "kernels/divisor.h"

namespace jaxdeform {

constexpr int kMaxRank = 3;

// The row index of an out-of-bounds corner. Kernels treat it as a row of zeros.
constexpr int32_t kNoRow = -1;

// Coordinates are clamped to [-kFar, kFar], so they fit in int32. Every image side is below kFar.
constexpr int32_t kFar = 1 << 30;

// One value for each axis, in axis order: (z, y, x).
template <typename T, int kRank = kMaxRank>
struct Point {
  T along[kRank] = {};

  JD_INLINE T& operator[](int axis) { return along[axis]; }
  JD_INLINE const T& operator[](int axis) const { return along[axis]; }
};

// The properties of sample n that are the same for all queries.
template <typename Index, int kRank>
struct Site {
  Index start = {};          // The first row of the row-major image that it reads.
  Point<Index, kRank> size;  // That image's size. Zeros make every sample NaN.
  Point<Index, kRank> tap;   // Its position in a convolution's window.
};

template <typename M>
JD_INLINE typename M::Real Splat(double value) {
  return static_cast<typename M::Scalar>(value) - typename M::Real{};
}

// Maps NaN to `low`, so the result is always safe to convert to an index.
template <typename Real>
JD_INLINE Real Clamp(Real x, Real low, Real high) {
  x = x > low ? x : low;
  return x < high ? x : high;
}

template <typename Index>
JD_INLINE auto IsNegative(Index i) {
  return i > 0x7fffffffu;
}

// All ones where `condition` holds, and zero elsewhere. ORing all ones into a row gives kNoRow.
template <typename Index, typename Condition>
JD_INLINE Index AllBitsIf(Condition condition) {
  return condition ? ~Index{} : Index{};
}

// Like np.unravel_index on a row-major grid, except that the first axis is unbounded.
template <int kRank>
JD_INLINE Point<uint32_t, kRank> Unravel(uint32_t flat, const Point<Divisor>& size) {
  Point<uint32_t, kRank> place;
  JD_UNROLL for (int axis = kRank - 1; axis > 0; --axis) {
    place[axis] = flat;
    flat = size[axis].Divide(place[axis]);
  }
  place[0] = flat;
  return place;
}

}  // namespace jaxdeform
