// A sampler turns a sample's coordinates into the rows that it reads, and their interpolation
// weights.
//
// Every sampler is separable: a coordinate map, and along each axis an interpolant and a padding
// rule. A sample's corners are the tensor product of each axis's taps:
//
//   row(corner)    = start + sum over axes of  pixel[axis][tap] * stride[axis]
//   weight(corner) = product over axes of  Weight(tap, fraction[axis])
#pragma once

#include "kernels/coordinate_maps.h"

namespace jaxdeform {

JD_INLINE constexpr int Power(int base, int exponent) {
  return exponent == 0   ? 1
         : exponent == 1 ? base
         : exponent == 2 ? base * base
                         : base * base * base;
}

// Where one sample has landed. Its corners are numbered row-major.
template <typename M, int kRank, typename Interpolant>
struct Footprint {
  using Real = typename M::Real;
  using Index = typename M::Index;
  static constexpr int kTaps = Interpolant::kTaps;

  Index start;
  Taps<Index, kTaps> taps[kRank];   // With each pixel multiplied by its axis's stride.
  Real fraction[kRank];             // NaN if the coordinate is.
  Point<Index, kRank> first_pixel;  // Of corner 0, which may be outside.
  Interpolant interpolant;

  // Makes it read nothing.
  JD_INLINE void Clear() {
    JD_UNROLL for (int tap = 0; tap < kTaps; ++tap) taps[0].outside[tap] = ~Index{};
  }

  static JD_INLINE constexpr int TapOf(int corner, int axis) {
    return unsigned(corner) / Power(kTaps, kRank - 1 - axis) % kTaps;
  }

  // All ones if the corner reads nothing.
  JD_INLINE Index Outside(int corner) const {
    Index outside = {};
    JD_UNROLL for (int axis = 0; axis < kRank; ++axis) {
      outside |= Pick(taps[axis].outside, TapOf(corner, axis));
    }
    return outside;
  }

  // The corner's row. The value is meaningless if the corner is out of bounds.
  JD_INLINE Index UncheckedRow(int corner) const {
    Index row = start;
    JD_UNROLL for (int axis = 0; axis < kRank; ++axis) {
      row += Pick(taps[axis].pixel, TapOf(corner, axis));
    }
    return row;
  }

  JD_INLINE Index Row(int corner) const { return UncheckedRow(corner) | Outside(corner); }

  // The corner's interpolation weight, or its derivative along the axis `along`.
  JD_INLINE Real Weight(int corner, int along = -1) const {
    Real weight = {};
    JD_UNROLL for (int axis = 0; axis < kRank; ++axis) {
      const int tap = TapOf(corner, axis);
      const Real factor = axis == along ? interpolant.template Slope<M>(tap, fraction[axis])
                                        : interpolant.template Weight<M>(tap, fraction[axis]);
      weight = axis == 0 ? factor : weight * factor;
    }
    return weight;
  }

 private:
  // values[tap], in a way that leaves the array in registers when `tap` is not a constant. Each
  // element is copied first, or clang would select between addresses and load from the stack.
  static JD_INLINE Index Pick(const Index (&values)[kTaps], int tap) {
    Index value = values[0];
    JD_UNROLL for (int i = 1; i < kTaps; ++i) {
      const Index element = values[i];
      value = tap == i ? element : value;
    }
    return value;
  }
};

// `Stored` is int32_t for integer coordinates, and float for those of any float type.
template <int kAxes, typename Map, typename InterpolantType, typename PaddingRule,
          typename Stored = float>
struct Sampler {
  using Interpolant = InterpolantType;
  using Padding = PaddingRule;
  static constexpr int kRank = kAxes, kCorners = Power(Interpolant::kTaps, kRank);

  template <typename M>
  using Coordinate =
      std::conditional_t<std::is_integral_v<Stored>, typename M::Index, typename M::Real>;
  using StoredType = Stored;
  template <typename M>
  using SiteType = Site<typename M::Index, kRank>;
  template <typename M>
  using FootprintType = Footprint<M, kRank, Interpolant>;

  Map map;
  Padding padding = {};
  Interpolant interpolant = {};

  // `coordinates` are in the order in which they are stored.
  template <typename M>
  JD_INLINE FootprintType<M> Locate(const Point<Coordinate<M>, kRank>& coordinates,
                                    const SiteType<M>& site,
                                    const Point<typename M::Index, kRank>& origin) const {
    using Real = typename M::Real;
    using Index = typename M::Index;
    FootprintType<M> footprint;
    footprint.start = site.start;
    footprint.interpolant = interpolant;
    Index stride = Index{} + 1u;
    JD_UNROLL for (int axis = kRank - 1; axis >= 0; --axis) {
      const Coordinate<M> coordinate = coordinates[Map::template StoredAxis<kRank>(axis)];
      Index anchor, is_undefined = AllBitsIf<Index>(site.size[0] == 0u);
      Real fraction = {};
      if constexpr (std::is_integral_v<Stored>) {
        anchor = coordinate;
      } else {
        const Real position = map.template Position<M>(coordinate, site, axis);
        const Real bounded = Clamp(position, Splat<M>(-kFar), Splat<M>(kFar));
        const Real whole = Interpolant::template Anchor<M>(bounded);
        anchor = origin[axis] + M::ToIndex(whole);
        fraction = bounded - whole;
        is_undefined |= AllBitsIf<Index>(position != position);
      }
      footprint.fraction[axis] = BitCast<Real>(BitCast<Index>(fraction) | is_undefined);  // NaN.

      auto& taps = footprint.taps[axis];
      taps.is_flat = Index{};
      JD_UNROLL for (int tap = 0; tap < Interpolant::kTaps; ++tap) {
        taps.pixel[tap] = anchor + uint32_t(tap) - uint32_t(-Interpolant::kFirstTap);
        taps.outside[tap] = is_undefined;
      }
      padding.template Apply<M>(taps, site.size[axis], axis);
      footprint.first_pixel[axis] = taps.pixel[0];
      JD_UNROLL for (int tap = 0; tap < Interpolant::kTaps; ++tap) taps.pixel[tap] *= stride;
      stride *= site.size[axis];
    }
    return footprint;
  }
};

// A sample's gradients, summed over its corners from the dot of each one's row with the cotangent.
template <typename M, typename Sampler>
class SampleGradients {
  using Real = typename M::Real;
  using Index = typename M::Index;
  static constexpr int kRank = Sampler::kRank;

 public:
  JD_INLINE void Add(const typename Sampler::template FootprintType<M>& footprint, int corner,
                     Real dot) {
    // Ignore the dot of an out-of-bounds corner, which an infinite cotangent would make NaN.
    dot = footprint.Row(corner) == ~Index{} ? Real{} : dot;
    weight_ += footprint.Weight(corner) * dot;
    JD_UNROLL for (int axis = 0; axis < kRank; ++axis) {
      slope_[axis] += footprint.Weight(corner, axis) * dot;
    }
  }

  JD_INLINE Real OfWeight() const { return weight_; }

  // The coordinates' gradient, with its axes in the order in which the coordinates are stored.
  JD_INLINE Point<Real, kRank> OfCoordinates(
      const Sampler& sampler, const typename Sampler::template FootprintType<M>& footprint,
      const typename Sampler::template SiteType<M>& site, Real weight) const {
    Point<Real, kRank> gradient;
    JD_UNROLL for (int axis = 0; axis < kRank; ++axis) {
      const Real slope = footprint.taps[axis].is_flat != 0u ? Real{} : slope_[axis];
      gradient[sampler.map.template StoredAxis<kRank>(axis)] =
          slope * weight * sampler.map.template Scale<M>(site, axis);
    }
    return gradient;
  }

 private:
  Real weight_ = {}, slope_[kRank] = {};
};

// The tangents of a sample's coefficients, from those of its weight and its coordinates. It is the
// transpose of SampleGradients.
template <typename M, typename Sampler>
class SampleTangents {
  using Real = typename M::Real;
  using Index = typename M::Index;
  using Footprint = typename Sampler::template FootprintType<M>;
  static constexpr int kRank = Sampler::kRank;

 public:
  // `of_coordinates` are in the order in which they are stored. Pass zeros for an absent tangent.
  JD_INLINE SampleTangents(const Sampler& sampler, const Footprint& footprint,
                           const typename Sampler::template SiteType<M>& site, Real weight,
                           Real of_weight, const Point<Real, kRank>& of_coordinates)
      : of_weight_(of_weight) {
    JD_UNROLL for (int axis = 0; axis < kRank; ++axis) {
      const Real of_position = of_coordinates[sampler.map.template StoredAxis<kRank>(axis)] *
                               sampler.map.template Scale<M>(site, axis);
      motion_[axis] = footprint.taps[axis].is_flat != 0u ? Real{} : weight * of_position;
    }
  }

  JD_INLINE Real OfCoefficient(const Footprint& footprint, int corner) const {
    const Real weight = footprint.Weight(corner);
    Real tangent = weight * of_weight_;
    if constexpr (Sampler::kCorners > 1) {
      JD_UNROLL for (int axis = 0; axis < kRank; ++axis) {
        tangent += footprint.Weight(corner, axis) * motion_[axis];
      }
    }
    // An out-of-bounds corner gets 0 * weight, so a NaN coordinate still propagates. The corner's
    // own tangent may be infinite, and would turn the row of zeros into NaN.
    return footprint.Row(corner) == ~Index{} ? weight * Real{} : tangent;
  }

 private:
  Real of_weight_, motion_[kRank];
};

}  // namespace jaxdeform
