// The softmax over each query's samples in a tile, for ops whose weights come as logits.
#pragma once

#include <limits>

#include "kernels/cpu/shuffles.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

// exp(x) for x <= 0, to a few ulp. Results below the normal range are zero, and NaN stays NaN.
//
//   exp(x) = 2^n * exp(r),  where n = round(x / ln 2) and r = x - n ln 2
template <typename A>
JD_INLINE typename Simd<A>::Real ExpOfNegative(typename Simd<A>::Real x) {
  using S = Simd<A>;
  using Real = typename S::Real;
  using Limits = std::numeric_limits<A>;
  // The first part has nine bits, so its product with n is exact.
  constexpr double kLn2High = 0.693359375, kLn2Low = -2.12194440054690583e-4;
  constexpr double kLn2 = kLn2High + kLn2Low;
  // Adding 1.5 * 2^(fraction bits) rounds to an integer, and leaves that in the low bits.
  constexpr int kFractionBits = Limits::digits - 1;
  constexpr A kRounder = int64_t{3} << (kFractionBits - 1);
  const Real rounded = x * A(1 / kLn2) + kRounder, n = rounded - kRounder;
  const Real r = x - n * A(kLn2High) - n * A(kLn2Low);

  // Taylor's series. With |r| <= ln 2 / 2, the first term left out is 5e-9 or 4e-18.
  constexpr int kDegree = sizeof(A) == 4 ? 7 : 13;
  double factorial = 1;
  JD_UNROLL for (int k = 2; k <= kDegree; ++k) factorial *= k;
  Real series = S::Broadcast(1 / factorial);
  JD_UNROLL for (int k = kDegree; k > 0; --k) series = series * r + A(1 / (factorial /= k));

  using Index = typename S::Index;
  const Index power = (BitCast<Index>(rounded) << kFractionBits) + BitCast<Index>(S::Broadcast(1));
  return x < A((Limits::min_exponent - 1) * kLn2) ? Real{} : series * BitCast<Real>(power);
}

// Works on planes of [queries][samples], each with a vector to spare. A query's last vector may run
// into the next query, whose stores then overwrite that part, so no step can work in place.
template <typename A>
class Softmax {
  using S = Simd<A>;
  using Real = typename S::Real;

 public:
  explicit Softmax(int64_t samples)
      : samples_(samples),
        last_((samples - 1) / S::kLanes * S::kLanes),
        in_last_(S::FirstLanes(samples - last_)) {}

  // weight = exp(logit - the largest logit) / the sum of those
  //
  // As in jax.nn.softmax, all weights are NaN if a logit is NaN or +inf, or if all are -inf. The
  // three loops keep the chains of dependent instructions short.
  [[gnu::noinline]] void Normalize(int64_t size, A* logits_then_weights, A* scratch) const {
    const Softmax self = *this;  // A local, which no store can be thought to change.
    A* const plane = logits_then_weights;
    for (int64_t first = 0; first < size; first += self.samples_) {
      const Real largest = self.Reduce(
          first, -std::numeric_limits<A>::infinity(), [=](int64_t i) { return S::Load(plane + i); },
          [](Real a, Real b) { return a > b ? a : b; });
      self.ForEach(first, [=](int64_t i) { S::Store(scratch + i, S::Load(plane + i) - largest); });
    }
    for (int64_t i = 0; i < size; i += S::kLanes) {
      S::Store(scratch + i, ExpOfNegative<A>(S::Load(scratch + i)));
    }
    for (int64_t first = 0; first < size; first += self.samples_) {
      const Real sum = self.Sum(first, [=](int64_t i) { return S::Load(scratch + i); });
      self.ForEach(first, [=](int64_t i) { S::Store(plane + i, S::Load(scratch + i) / sum); });
    }
  }

  // to = weight * (from - the sum of weight * from)
  //
  // The Jacobian is symmetric. So this takes the logits' tangent to the weights', and also the
  // weights' gradient to the logits'.
  [[gnu::noinline]] void Differentiate(int64_t size, const A* weights, const A* from, A* to) const {
    const Softmax self = *this;
    for (int64_t first = 0; first < size; first += self.samples_) {
      const Real mean =
          self.Sum(first, [=](int64_t i) { return S::Load(weights + i) * S::Load(from + i); });
      self.ForEach(first, [=](int64_t i) {
        S::Store(to + i, S::Load(weights + i) * (S::Load(from + i) - mean));
      });
    }
  }

 private:
  // Calls f(i) for each vector of the query that starts at `first`.
  template <typename F>
  JD_INLINE void ForEach(int64_t first, F f) const {
    int64_t i = 0;
    do f(first + i);
    while ((i += S::kLanes) <= last_);
  }

  // Combines term(i) over that query's samples, and returns the result in every lane.
  template <typename Term, typename Combine>
  JD_INLINE Real Reduce(int64_t first, A identity, Term term, Combine combine) const {
    Real total = in_last_ != 0 ? term(first + last_) : S::Broadcast(identity);
    for (int64_t i = 0; i < last_; i += S::kLanes) total = combine(total, term(first + i));
    return Shuffles<A>::AcrossLanes(total, combine);
  }

  template <typename Term>
  JD_INLINE Real Sum(int64_t first, Term term) const {
    return Reduce(first, 0, term, [](Real a, Real b) { return a + b; });
  }

  int64_t samples_, last_;  // The latter is where a query's last vector starts.
  typename S::Index in_last_;
};

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
