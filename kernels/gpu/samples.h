// Reads a query's samples, and locates them.
#pragma once

#include "kernels/gpu/rows.h"
#include "kernels/sampling.h"

namespace jaxdeform::gpu {

// The number policy of kernels/geometry.h.
template <typename A>
struct ScalarMath {
  using Scalar = A;
  using Real = A;
  using Index = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;

  static JD_INLINE Real Floor(Real x) {
    if constexpr (std::is_same_v<A, float>) return __builtin_floorf(x);
    return __builtin_floor(x);
  }
  static JD_INLINE Index ToIndex(Real x) { return static_cast<int32_t>(x); }
  static JD_INLINE Real ToReal(Index i) { return static_cast<int32_t>(i); }
  static JD_INLINE bool Any(bool condition) { return condition; }
  static JD_INLINE Index Remainder(Index x, Index divisor) {
    return uint32_t(x) % uint32_t(divisor);
  }
};

// One query in one head, with all that its samples have in common.
template <typename Count, int kRank>
struct Query {
  Count batch, head, index;                // `index` is counted within the example.
  Count data_example, derivative_example;  // That serve `batch`; see Sampling.
  int64_t weights_at, coordinates_at;
  Point<uint32_t, kRank> origin;
  bool exists;   // False in the tail of a launch.
  bool is_live;  // It exists, and is not masked.
};

// Past a query's last sample, or in a dead query, it reads nothing.
template <typename A, typename Sampler, int kSiblings>
struct Sample {
  typename Sampler::template SiteType<ScalarMath<A>> site;
  typename Sampler::template FootprintType<ScalarMath<A>> footprint;
  A weight[kSiblings];

  JD_DEVICE int32_t Row(int corner) const { return footprint.Row(corner); }
  JD_DEVICE A Coefficient(int corner, int sibling = 0) const {
    return footprint.Share(corner) * weight[sibling];
  }
};

// Whether a kernel with packs can take the problem: it counts rows, vectors and bytes in 32 bits.
// Any other would fill the largest GPUs.
inline bool HasShortCounts(const Sampling& problem) {
  const int64_t vectors = problem.queries * problem.VectorsPerQuery();
  return problem.heads * problem.channels < 1 << 30 &&
         problem.batch * Max(problem.rows, vectors) * problem.heads <= INT32_MAX;
}

template <typename SamplerType, VectorPer kVectorPer, bool kHasShortCounts>
struct Samples {
  using Sampler = SamplerType;
  using Count = std::conditional_t<kHasShortCounts, uint32_t, int64_t>;
  static constexpr int kRank = Sampler::kRank, kCorners = Sampler::kCorners,
                       kSiblings = SiblingsOf(kVectorPer);
  static constexpr bool kColumns = kVectorPer == VectorPer::kSample;
  static constexpr bool kHeadsLast = std::is_same_v<Sampler, IndexSampler>;
  using Query = gpu::Query<Count, kRank>;
  template <typename A>
  using Located = Sample<A, Sampler, kSiblings>;

  Sampling problem;
  Sampler sampler;
  RowStride row_stride;
  Divisor queries_per_index;
  bool is_broadcast;

  Samples(const Sampling& sampling, const Sampler& chosen)
      : problem(sampling),
        sampler(chosen),
        queries_per_index(problem.layout.queries_per_index),
        is_broadcast(problem.data_example || problem.derivative_example) {
    const uint32_t elements = problem.heads * problem.channels;
    row_stride = {elements, elements * uint32_t(ByteWidth(problem.data.dtype)), elements * 4};
  }

  JD_DEVICE int count() const {
    JD_ASSUME(int(problem.samples) > 0);
    return int(problem.samples);
  }
  JD_DEVICE int vectors_per_query() const { return kColumns ? count() : kSiblings; }

  static JD_DEVICE int64_t Times(Count a, uint32_t b) {
    if constexpr (kHasShortCounts) return WideProduct(a, b);
    return a * b;
  }

  // The layouts are those of Sampling, chosen here while compiling.
  JD_DEVICE Query QueryAt(Count batch, Count head, Count index, bool exists) const {
    Query query = {batch, head, index, batch, batch, 0, 0, {}, exists, false};
    if (is_broadcast) {
      query.data_example = problem.data_example[batch];
      query.derivative_example = problem.derivative_example[batch];
    }
    Count flat = batch * Count(problem.queries) + index;
    query.is_live = exists && problem.IsLive(flat);
    query.origin = sampler.map.template Origin<kRank>(batch, index);
    const Count heads = problem.heads;
    if constexpr (kHeadsLast) {
      query.weights_at = Times(flat * kSiblings * heads, count()) + head;
      query.coordinates_at = Times(queries_per_index.Divide(flat) * heads, count()) + head;
    } else {
      query.weights_at = Times(flat * heads + head, count());
      query.coordinates_at = query.weights_at * kRank;
    }
    return query;
  }

  JD_DEVICE int64_t WeightAt(const Query& query, int n, int sibling) const {
    if (kHeadsLast) return query.weights_at + WideProduct(sibling * count() + n, problem.heads);
    return query.weights_at + uint32_t(n);
  }
  JD_DEVICE int64_t CoordinatesAt(const Query& query, int n) const {
    if (kHeadsLast) return query.coordinates_at + WideProduct(n, problem.heads);
    return query.coordinates_at + uint32_t(n) * kRank;
  }

  // Where channel 0 of a head is in an example's first row, of the data or of its derivative.
  JD_DEVICE int64_t RowsAt(Count example, Count head) const {
    return Times(example * Count(problem.rows) * Count(problem.heads) + head, problem.channels);
  }
  // Likewise in a query's first vector.
  JD_DEVICE int64_t VectorsAt(Count batch, Count head, Count index) const {
    const Count vector = (batch * Count(problem.queries) + index) * vectors_per_query();
    return Times(vector * Count(problem.heads) + head, problem.channels);
  }

  // A sample that is to read nothing takes the same steps, on zeros: a branch would cost more.
  template <typename A>
  JD_DEVICE Located<A> Locate(const Query& query, int n) const {
    using M = ScalarMath<A>;
    Located<A> sample;
    Point<typename Sampler::template Coordinate<M>, kRank> coordinates;
    const bool is_live = query.is_live && n < count();
    JD_UNROLL for (int sibling = 0; sibling < kSiblings; ++sibling) sample.weight[sibling] = 1;
    if (is_live) {
      const int64_t at = CoordinatesAt(query, n);
      if constexpr (std::is_integral_v<typename Sampler::StoredType>) {
        JD_UNROLL for (int i = 0; i < kRank; ++i) {
          coordinates[i] = problem.coordinates.As<int32_t>()[at + i];
        }
      } else {
        problem.coordinates.Load(at, coordinates.along);
      }
      JD_UNROLL for (int sibling = 0; sibling < kSiblings; ++sibling) {
        if (!problem.weights) break;
        sample.weight[sibling] = problem.weights.Load<A>(WeightAt(query, n, sibling));
      }
    }
    const auto site = sampler.map.template SiteOf<kRank>(query.batch, is_live ? n : 0);
    Point<typename M::Index, kRank> signed_origin;
    sample.site.start = site.start;
    JD_UNROLL for (int axis = 0; axis < kRank; ++axis) {
      sample.site.size[axis] = site.size[axis];
      sample.site.tap[axis] = site.tap[axis];
      signed_origin[axis] = int32_t(query.origin[axis]);
    }
    sample.footprint = sampler.template Locate<M>(coordinates, sample.site, signed_origin);
    if (!is_live) sample.footprint.Clear();
    return sample;
  }
};

}  // namespace jaxdeform::gpu
