// Interpolation kernels along one axis.
//
// A position is an integer `Anchor` plus a fraction t, and
//   value = sum over tap in [0, kTaps) of Weight(tap, t) * pixel[anchor + kFirstTap + tap]
// `Slope` is the derivative of `Weight` with respect to t. A NaN t must give NaN weights.
#pragma once

#include "kernels/geometry.h"

namespace jaxdeform {

enum class Method { kNearest, kLinear, kCubic, kBSpline };

// Rounds to the nearest pixel, with ties to even.
struct Nearest {
  static constexpr int kTaps = 1, kFirstTap = 0;

  template <typename M, typename Real>
  static JD_INLINE Real Anchor(Real position) {
    const Real below = M::Floor(position), excess = position - below, half = Splat<M>(0.5);
    const auto is_odd = (M::ToIndex(below) & 1u) != 0u;
    return ((excess > half) | ((excess == half) & is_odd)) ? below + Splat<M>(1) : below;
  }
  template <typename M, typename Real>
  static JD_INLINE Real Weight(int, Real t) {
    return t == t ? Splat<M>(1) : t;
  }
  template <typename M, typename Real>
  static JD_INLINE Real Slope(int, Real) {
    return Real{};
  }
};

struct Linear {
  static constexpr int kTaps = 2, kFirstTap = 0;

  template <typename M, typename Real>
  static JD_INLINE Real Anchor(Real position) {
    return M::Floor(position);
  }
  template <typename M, typename Real>
  static JD_INLINE Real Weight(int tap, Real t) {
    return tap == 0 ? Splat<M>(1) - t : t;
  }
  template <typename M, typename Real>
  static JD_INLINE Real Slope(int tap, Real) {
    return Splat<M>(tap == 0 ? -1 : 1);
  }
};

// Keys' cubic convolution, or the cubic B-spline. They differ only in their coefficients, so they
// share their kernels. With u the distance from the nearer of the two middle taps,
//                 any                    Keys                           B-spline
//   middle taps   a u^3 + b u^2 + c      (A + 2) u^3 - (A + 3) u^2 + 1  u^3 / 2 - u^2 + 2 / 3
//   outer taps    (d u + e) (1 - u)^2    A u (1 - u)^2                  (1 - u)^3 / 6
struct Cubic : Linear {
  static constexpr int kTaps = 4, kFirstTap = -1;
  static constexpr double kA = -0.75;
  bool is_bspline = false;

  template <typename M, typename Real>
  JD_INLINE Real Weight(int tap, Real t) const {
    const Real one = Splat<M>(1), u = tap < 2 ? t : one - t;
    if (tap == 0 || tap == 3) {
      return (Either<M>(kA, -1. / 6) * u + Either<M>(0, 1. / 6)) * (one - u) * (one - u);
    }
    return (Either<M>(kA + 2, 0.5) * u - Either<M>(kA + 3, 1)) * u * u + Either<M>(1, 2. / 3);
  }
  template <typename M, typename Real>
  JD_INLINE Real Slope(int tap, Real t) const {
    const Real one = Splat<M>(1), u = tap < 2 ? t : one - t, sign = tap < 2 ? one : -one;
    if (tap == 0 || tap == 3) {
      return sign * (one - u) * (Either<M>(kA, -0.5) - Either<M>(3 * kA, -0.5) * u);
    }
    return sign * (Either<M>(3 * (kA + 2), 1.5) * u - Either<M>(2 * (kA + 3), 2)) * u;
  }

 private:
  template <typename M>
  JD_INLINE typename M::Real Either(double keys, double bspline) const {
    using Scalar = typename M::Scalar;
    return (is_bspline ? Scalar(bspline) : Scalar(keys)) - typename M::Real{};
  }
};

}  // namespace jaxdeform
