#include "kernels/cpu/locator.h"

#include "kernels/cpu/entries.h"
#include "kernels/cpu/shuffles.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {
namespace {

// Planes and the sampler are copied to locals, where no store can be thought to change them.
template <typename A, typename Sampler, int kSiblings>
class SamplerLoops final : public Locator<A> {
  using S = Simd<A>;
  using Real = typename S::Real;
  using Index = typename S::Index;
  using Fields = Planes<A>;
  static constexpr int kLanes = S::kLanes, kRank = Sampler::kRank, kCorners = Sampler::kCorners,
                       kStep = StepOf(kCorners);
  static constexpr bool kIsWindow = std::is_same_v<decltype(Sampler::map), Window>;

 public:
  SamplerLoops(const Folded& problem, const Sampler& sampler)
      : Locator<A>(kCorners),
        sampler_(sampler),
        queries_(problem.queries),
        samples_(problem.samples),
        folds_(problem.folds) {}

  void LoadSites(int64_t batch, Planes<A> planes) const override {
    for (int64_t n = 0; n < samples_; ++n) {
      const auto site = sampler_.map.template SiteOf<kRank>(batch, n);
      for (int64_t i = n; i < planes.size; i += samples_) {
        Field(planes, Fields::kStart)[i] = site.start;
        for (int axis = 0; axis < kRank; ++axis) {
          Field(planes, Fields::kSize + axis)[i] = site.size[axis];
          Field(planes, Fields::kTap + axis)[i] = site.tap[axis];
        }
        if constexpr (kIsWindow) {
          const uint32_t pixel = uint32_t(i) / uint32_t(samples_) / uint32_t(folds_.value());
          Field(planes, Fields::kShift)[i] = pixel * sampler_.map.stride[kRank - 1];
        }
      }
    }
  }

  void LoadOrigins(int64_t batch, const std::vector<int64_t>& queries,
                   Planes<A> planes) const override {
    if constexpr (kIsWindow) {
      // The queries are consecutive, and along a line only the last axis's origin changes. So this
      // takes the rest of a line at a time, or the rest of a pixel whose heads a tile has split.
      const Window& map = sampler_.map;
      const Divisor& width = map.output[kRank - 1];
      for (int64_t i = 0, count = queries.size(); i < count;) {
        uint32_t head = queries[i] - batch * queries_;
        const uint32_t pixel = folds_.Divide(head);
        const auto origin = map.Origin<kRank>(batch, pixel);
        uint32_t column = pixel + (map.first_query ? map.first_query[batch] : 0);
        width.Divide(column);
        const int64_t pixels = head > 0 ? 1 : width.value() - column;
        const int64_t run = Min(pixels * folds_.value() - head, count - i);
        for (int64_t n = 0; n < run * samples_; n += kLanes) {
          const Index shift = S::Load(Field(planes, Fields::kShift) + n);
          JD_UNROLL for (int axis = 0; axis < kRank; ++axis) {
            S::Store(Field(planes, Fields::kOrigin + axis) + i * samples_ + n,
                     (axis == kRank - 1 ? shift : Index{}) + origin[axis]);
          }
        }
        i += run;
      }
    }
  }

  void Locate(const Planes<A> tile) const override {
    const Planes<A> planes = tile;
    const Sampler sampler = sampler_;
    for (int64_t i = 0; i < planes.size; i += kLanes) {
      const auto footprint = FootprintAt(sampler, planes, i);
      for (int step = 0; step < kCorners / kStep; ++step) {
        JD_UNROLL for (int k = 0; k < kStep; ++k) {
          const int corner = step * kStep + k;
          S::Store(planes.rows + corner * planes.plane + i, footprint.Row(corner));
          JD_UNROLL for (int sibling = 0; sibling < kSiblings; ++sibling) {
            const Real weight = S::Load(planes.weights + sibling * planes.plane + i);
            S::Store(planes.coefficients + (corner + sibling) * planes.plane + i,
                     footprint.Weight(corner) * weight);
          }
        }
      }
      if (__builtin_expect(planes.coefficients_tangent != nullptr, false)) {
        StoreTangents(sampler, planes, i, footprint);
      }
    }
  }

  void Differentiate(const Planes<A> tile) const override {
    constexpr int kDots = kStep * kSiblings;
    const Planes<A> planes = tile;
    const Sampler sampler = sampler_;
    for (int64_t i = 0; i < planes.size; i += kLanes) {
      const auto footprint = FootprintAt(sampler, planes, i);
      SampleGradients<S, Sampler> gradients[kSiblings];
      for (int step = 0; step < kCorners / kStep; ++step) {
        const A* const of_step = planes.dots + step * kDots * planes.plane;
        Point<Real, kDots> dots;
        if (planes.dots_are_by_corner) {
          JD_UNROLL for (int k = 0; k < kDots; ++k) dots[k] =
              S::Load(of_step + k * planes.plane + i);
        } else {
          dots = Shuffles<A>::template LoadInterleaved<kDots>(of_step + i * kDots);
        }
        JD_UNROLL for (int k = 0; k < kDots; ++k) {
          gradients[k % kSiblings].Add(footprint, step * kStep + k / kSiblings, dots[k]);
        }
      }
      JD_UNROLL for (int sibling = 0; sibling < kSiblings; ++sibling) {
        S::Store(planes.weights_gradient + sibling * planes.plane + i,
                 gradients[sibling].OfWeight());
      }
      if constexpr (kCorners > 1) {
        Shuffles<A>::StoreInterleaved(
            planes.coordinates_gradient + kRank * i,
            gradients[0].OfCoordinates(sampler, footprint, SiteAt(sampler, planes, i),
                                       S::Load(planes.weights + i)));
      }
    }
  }

 private:
  template <typename Footprint>
  static JD_INLINE void StoreTangents(const Sampler& sampler, const Planes<A>& planes, int64_t i,
                                      const Footprint& footprint) {
    Point<Real, kRank> of_coordinates;
    if constexpr (kCorners > 1) {
      of_coordinates =
          Shuffles<A>::template LoadInterleaved<kRank>(planes.coordinates_tangent + kRank * i);
    }
    for (int sibling = 0; sibling < kSiblings; ++sibling) {
      const int64_t at = sibling * planes.plane + i;
      const SampleTangents<S, Sampler> tangents(
          sampler, footprint, SiteAt(sampler, planes, i), S::Load(planes.weights + at),
          S::Load(planes.weights_tangent + at), of_coordinates);
      for (int corner = 0; corner < kCorners; ++corner) {
        S::Store(planes.coefficients_tangent + corner * planes.plane + at,
                 tangents.OfCoefficient(footprint, corner));
      }
    }
  }

  static JD_INLINE int32_t* Field(const Planes<A>& planes, int field) {
    return planes.sites + field * planes.plane;
  }

  static JD_INLINE Point<Index, kRank> PointAt(const Planes<A>& planes, int field, int64_t i) {
    Point<Index, kRank> point;
    JD_UNROLL for (int axis = 0; axis < kRank; ++axis) {
      point[axis] = S::Load(Field(planes, field + axis) + i);
    }
    return point;
  }

  static JD_INLINE Site<Index, kRank> SiteAt(const Sampler& sampler, const Planes<A>& planes,
                                             int64_t i) {
    Site<Index, kRank> site;
    if constexpr (std::is_base_of_v<Image, decltype(Sampler::map)>) {  // One for all samples.
      JD_UNROLL for (int axis = 0; axis < kRank; ++axis) site.size[axis] += sampler.map.size[axis];
    } else {
      site.start = S::Load(Field(planes, Fields::kStart) + i);
      site.size = PointAt(planes, Fields::kSize, i);
    }
    site.tap = PointAt(planes, Fields::kTap, i);
    return site;
  }

  static JD_INLINE auto FootprintAt(const Sampler& sampler, const Planes<A>& planes, int64_t i) {
    const auto site = SiteAt(sampler, planes, i);
    const auto origin = kIsWindow ? PointAt(planes, Fields::kOrigin, i) : Point<Index, kRank>{};
    if constexpr (std::is_integral_v<typename Sampler::StoredType>) {
      return sampler.template Locate<S>(
          Shuffles<A>::template LoadInterleaved<kRank>(planes.integers + kRank * i), site, origin);
    } else {
      return sampler.template Locate<S>(
          Shuffles<A>::template LoadInterleaved<kRank>(planes.coordinates + kRank * i), site,
          origin);
    }
  }

  const Sampler sampler_;
  const int64_t queries_, samples_;
  const Divisor folds_;
};

template <typename A, int kSiblings, typename Map>
std::unique_ptr<const Locator<A>> Make(const Folded& problem, const Map& map) {
  const Locator<A>* locator = nullptr;
  VisitSampler(map, [&](const auto& sampler) {
    locator = new SamplerLoops<A, std::decay_t<decltype(sampler)>, kSiblings>(problem, sampler);
  });
  return std::unique_ptr<const Locator<A>>(locator);
}

}  // namespace

template <typename A>
std::unique_ptr<const Locator<A>> Locator<A>::For(const Folded& problem, const AnyMap& map) {
  return problem.siblings() == 4 ? Make<A, 4>(problem, std::get<Indices>(map))
                                 : Make<A, 1>(problem, map);
}

template class Locator<float>;
template class Locator<double>;

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
