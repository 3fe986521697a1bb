// A tile of queries: works out their entries a vector of samples at a time, and turns their dots
// into gradients.
//
// It holds one head. Where the operands have their heads last it holds a run of them, side by side
// as in memory, since copying one head's elements out of each cache line costs as much as the sums.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/cpu/memory.h"
#include "kernels/cpu/products.h"
#include "kernels/cpu/walk.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

template <typename A, typename Sampler>
class Tile {
  using S = Simd<A>;
  using Real = typename S::Real;
  using Index = typename S::Index;
  using Coordinate = std::conditional_t<Sampler::kIntegers, int32_t, A>;
  static constexpr int kLanes = S::kLanes, kCorners = Sampler::kCorners, kAxes = Sampler::kAxes,
                       kSiblings = Sampler::kSiblings, kTerms = kTermsOf<Sampler>;
  // The planes of this many samples take a third of a 32 KiB cache, and leave the rest to rows.
  static constexpr int64_t kSamples = 128;

 public:
  Tile(const Sampling& problem, const Sampler& sampler, int64_t most_heads = 1)
      : problem_(problem),
        sampler_(sampler),
        capacity_(Max(1, kSamples / problem.samples)),
        plane_(RoundUp((capacity_ * problem.samples + 3) * most_heads, kLanes) + kLanes) {
    queries_.reserve(capacity_);
    coordinates_.Zeros(kAxes * plane_);
    std::fill_n(weights_.Reserve(kSiblings * plane_), kSiblings * plane_, A{1});
    sites_.Zeros(kSiteFields * plane_);
    rows_.Zeros(kCorners * plane_);
    coefficients_.Reserve(kTerms * plane_);
    dots_.Reserve(kTerms * plane_);
    gradients_.Reserve((kSiblings + 2) * plane_);
  }

  int64_t capacity() const { return capacity_; }
  // Counted over the whole batch.
  const std::vector<int64_t>& queries() const { return queries_; }

  // Where the next tile starts, counted likewise.
  int64_t next_query() const { return next_query_; }

  // Takes live queries off the front of `span`, in one example. `sequel` is the query that the
  // caller will take after the span's.
  void Select(int64_t batch, Span& span, int64_t sequel) {
    if (batch != batch_) LoadSites(batch);
    queries_.clear();
    const int64_t first = batch * problem_.queries;
    for (; span.begin < span.end && int64_t(queries_.size()) < capacity_; ++span.begin) {
      const int64_t query = first + span.begin;
      if (!problem_.IsLive(query)) continue;
      if constexpr (Sampler::kHasOrigins) {
        const Pair<uint32_t> origin = sampler_.Origin(batch, span.begin);
        for (int64_t n = 0, i = size(); n < problem_.samples; n += kLanes) {
          S::Store(Field(kOriginY) + i + n, Index{} + origin.first);
          S::Store(Field(kOriginX) + i + n, Index{} + origin.second);
        }
      }
      queries_.push_back(query);
    }
    next_query_ = first + (span.begin < span.end ? span.begin : sequel);
  }

  // The entries of the selected queries in the heads [head, head + heads).
  Entries<A> Locate(int64_t head, int64_t heads = 1) {
    head_ = head;
    heads_ = heads;
    LoadOperands();
    const Planes planes = GetPlanes();
    int32_t* const rows = rows_.data();
    A* const coefficients = coefficients_.data();
    for (int64_t i = 0, end = size(); i < end; i += kLanes) {
      const Footprint<S, kCorners> footprint = planes.FootprintAt(i);
      JD_UNROLL for (int term = 0; term < kTerms; ++term) {
        if (term < kCorners) S::Store(rows + term * planes.plane + i, footprint.row[term]);
        S::Store(coefficients + term * planes.plane + i,
                 footprint.share[term % kCorners] * planes.WeightAt(term / kCorners, i));
      }
    }
    return {
        int64_t(queries_.size()), problem_.samples, heads, plane_, kCorners, rows, coefficients};
  }

  // What the next tile will read and write of the samples of `head`.
  Lookahead NextSamples(int64_t head, const SamplingGradients& results = {}) const {
    Lookahead lookahead;
    if constexpr (!Sampler::kHeadsLast) {  // Those are one stream, which the hardware follows.
      const int64_t first = problem_.WeightsAt<Sampler>(next_query_, head, 0);
      const int64_t count = problem_.samples, stride = problem_.heads * count;
      for (const Array array : {problem_.weights, results.weights}) {
        lookahead.Add(array, first, stride, count);
      }
      for (const Array array : {problem_.coordinates, results.coordinates}) {
        lookahead.Add(array, kAxes * first, kAxes * stride, kAxes * count);
      }
    }
    return lookahead;
  }

  // Zeros for the located entries' dots to be added to.
  A* ClearDots() { return dots_.Zeros(kTerms * plane_); }

  // Writes the weights' and the coordinates' gradients, from those dots.
  void Differentiate(const SamplingGradients& results) {
    const A* const dots = dots_.data();
    const Planes planes = GetPlanes();
    A* const weights = gradients_.data();
    A* const coordinates = weights + kSiblings * plane_;
    for (int64_t i = 0, end = size(); i < end; i += kLanes) {
      Real dot[kTerms];
      LoadTerms(dots + i * kTerms, dot);
      const SampleGradients<S, Sampler> gradients(
          planes.sampler, planes.SiteAt(i), planes.FootprintAt(i), planes.WeightAt(0, i), dot);
      JD_UNROLL for (int s = 0; s < kSiblings; ++s) {
        S::Store(weights + s * planes.plane + i, gradients.weight[s]);
      }
      if constexpr (kCorners == 4) {
        const auto [first, second] = gradients.coordinates;
        S::Store(coordinates + 2 * i, S::template Zip<0>(first, second));
        S::Store(coordinates + 2 * i + kLanes, S::template Zip<1>(first, second));
      }
    }
    if (results.weights) {
      VisitFloats(results.weights, [&](auto* to) { MoveWeights<kOut>(to, weights); });
    }
    if (kCorners == 4 && results.coordinates) {
      VisitFloats(results.coordinates, [&](auto* to) { MoveCoordinates<kOut>(to, coordinates); });
    }
  }

 private:
  enum SiteField { kStart, kHeight, kWidth, kTapY, kTapX, kOriginY, kOriginX, kSiteFields };
  enum Direction { kIn, kOut };

  // What the vector loops read, copied to where no store of theirs can be thought to change it.
  struct Planes {
    Sampler sampler;
    int64_t plane;
    const Coordinate* coordinates;
    const A* weights;
    const int32_t* sites;

    JD_INLINE Index Get(SiteField field, int64_t i) const {
      return S::Load(sites + field * plane + i);
    }
    JD_INLINE Real WeightAt(int sibling, int64_t i) const {
      return S::Load(weights + sibling * plane + i);
    }
    JD_INLINE Site<Index> SiteAt(int64_t i) const {
      return {{Get(kStart, i), Get(kHeight, i), Get(kWidth, i)}, {Get(kTapY, i), Get(kTapX, i)}};
    }
    JD_INLINE Footprint<S, kCorners> FootprintAt(int64_t i) const {
      const auto low = S::Load(coordinates + kAxes * i);
      Pair<std::decay_t<decltype(low)>> sample = {low, {}};
      if constexpr (kAxes == 2) {
        const auto high = S::Load(coordinates + kAxes * i + kLanes);
        sample = {S::template Unzip<0>(low, high), S::template Unzip<1>(low, high)};
      }
      return sampler.template Locate<S>(sample, SiteAt(i),
                                        Pair<Index>{Get(kOriginY, i), Get(kOriginX, i)});
    }
  };

  Planes GetPlanes() const {
    return {sampler_, plane_, coordinates_.data(), weights_.data(), sites_.data()};
  }
  int64_t size() const { return queries_.size() * problem_.samples * heads_; }
  int32_t* Field(SiteField field) const { return sites_.data() + field * plane_; }

  void LoadSites(int64_t batch) {
    batch_ = batch;
    for (int64_t n = 0; n < problem_.samples; ++n) {
      const auto [map, tap] = sampler_.SiteOf(batch, n);
      const uint32_t fields[] = {map.start, map.height, map.width, tap.first, tap.second};
      for (int64_t i = n; i < capacity_ * problem_.samples; i += problem_.samples) {
        for (int field = 0; field < kOriginY; ++field) Field(SiteField(field))[i] = fields[field];
      }
    }
  }

  void LoadOperands() {
    const auto load = [&](auto* from) { MoveCoordinates<kIn>(from, coordinates_.data()); };
    if constexpr (Sampler::kIntegers) {
      load(problem_.coordinates.As<int32_t>());
    } else {
      VisitFloats(problem_.coordinates, load);
    }
    if (problem_.weights) {
      VisitFloats(problem_.weights, [&](auto* from) { MoveWeights<kIn>(from, weights_.data()); });
    }
  }

  static JD_INLINE void LoadTerms(const A* dots, Real (&terms)[kTerms]) {
    if constexpr (kTerms == 1) {
      terms[0] = S::Load(dots);
    } else {
      Real even[2], odd[2];
      JD_UNROLL for (int half = 0; half < 2; ++half) {
        const Real a = S::Load(dots + 2 * half * kLanes),
                   b = S::Load(dots + (2 * half + 1) * kLanes);
        even[half] = S::template Unzip<0>(a, b);
        odd[half] = S::template Unzip<1>(a, b);
      }
      terms[0] = S::template Unzip<0>(even[0], even[1]);
      terms[1] = S::template Unzip<0>(odd[0], odd[1]);
      terms[2] = S::template Unzip<1>(even[0], even[1]);
      terms[3] = S::template Unzip<1>(odd[0], odd[1]);
    }
  }

  template <Direction kDirection, typename T>
  void MoveCoordinates(T* array, std::conditional_t<kDirection == kIn, Coordinate, A>* plane) {
    Move<kDirection>(array, plane, kAxes * problem_.samples,
                     [&](int64_t query) { return problem_.CoordinatesAt(sampler_, query, head_); });
  }

  template <Direction kDirection, typename T>
  void MoveWeights(T* array, A* planes) {
    for (int s = 0; s < kSiblings; ++s) {
      Move<kDirection>(array, planes + s * plane_, problem_.samples, [&](int64_t query) {
        return problem_.template WeightsAt<Sampler>(query, head_, s);
      });
    }
  }

  // Copies `count` elements of each selected query and located head between an array and a plane.
  template <Direction kDirection, typename T, typename U, typename Offset>
  JD_INLINE void Move(T* array, U* plane, int64_t count, Offset offset_of) {
    const int64_t stride = problem_.template SampleStride<Sampler>();
    // With the heads last, a run of only some of them has a short piece for each sample.
    const bool is_one_piece = !Sampler::kHeadsLast || heads_ == stride;
    const int64_t pieces = is_one_piece ? 1 : count, length = count * heads_ / pieces;
    for (const int64_t query : queries_) {
      T* const own = array + offset_of(query);
      for (int64_t i = 0; i < pieces; ++i, plane += length) {
        if constexpr (kDirection == kIn) Copy<A>(own + i * stride, plane, length);
        if constexpr (kDirection == kOut) Copy<A>(plane, own + i * stride, length);
      }
    }
  }

  const Sampling problem_;
  const Sampler sampler_;
  const int64_t capacity_, plane_;
  int64_t batch_ = -1, next_query_ = 0, head_ = 0, heads_ = 1;
  std::vector<int64_t> queries_;
  Buffer<Coordinate> coordinates_;
  Buffer<int32_t> sites_, rows_;
  Buffer<A> weights_, coefficients_, dots_, gradients_;
};

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
