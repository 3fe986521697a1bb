// A sampler's loops over a tile, a vector of samples at a time.
//
// They stand behind an interface, so that all else is compiled once and not for each sampler.
#pragma once

#include <memory>
#include <vector>

#include "kernels/cpu/folded.h"
#include "kernels/cpu/simd.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

// A tile's arrays. Each is made of planes, with an element for each sample and a vector to spare.
template <typename A>
struct Planes {
  // kShift is for windows: the distance along the last axis from the origin of sample 0 to that of
  // sample i, supposing that both belong to output pixels in the same line.
  enum SiteField { kStart, kShift, kSize, kTap = kSize + kMaxRank, kOrigin = kTap + kMaxRank };
  static constexpr int kSiteFields = kOrigin + kMaxRank;

  int64_t size, plane;
  int32_t* sites;  // [kSiteFields][plane]

  A* coordinates;     // [plane][rank]
  int32_t* integers;  // [plane][rank], in place of `coordinates` if those are integers.
  A* weights;         // [siblings][plane]

  int32_t* rows;    // [corners][plane]
  A* coefficients;  // [corners * siblings][plane]

  A* dots;                  // [steps][plane][a step's corners * siblings]
  A* weights_gradient;      // As weights.
  A* coordinates_gradient;  // As coordinates.
  bool dots_are_by_corner;  // Whether they are [corners][plane] instead.

  // A tangent pass has these in place of the dots and the gradients. Otherwise they are null.
  A* coefficients_tangent;
  A* weights_tangent;
  A* coordinates_tangent;
};

template <typename A>
class Locator {
 public:
  static std::unique_ptr<const Locator> For(const Folded& problem, const AnyMap& map);

  explicit Locator(int corners) : corners_(corners) {}
  virtual ~Locator() = default;

  int corners() const { return corners_; }

  // Fills in the sites of all `planes.size` samples, for queries of one example.
  virtual void LoadSites(int64_t batch, Planes<A> planes) const = 0;
  // Fills in the origins of `queries`, which are counted over the whole batch. A window's must be
  // consecutive.
  virtual void LoadOrigins(int64_t batch, const std::vector<int64_t>& queries,
                           Planes<A> planes) const = 0;
  // From coordinates and weights to rows and coefficients, and likewise for their tangents.
  virtual void Locate(Planes<A> planes) const = 0;
  // From dots to gradients.
  virtual void Differentiate(Planes<A> planes) const = 0;

 private:
  const int corners_;
};

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
