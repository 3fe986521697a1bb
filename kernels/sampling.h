// The problem that every op but PReLU poses: a sparse matrix times rows of channels.
//
//   gather    vector[q] = sum over the query's entries of  coefficient * rows[i]
//   dot       <vector[q], rows[i]>  for each entry, which gives the weights' and coordinates'
//             gradients
//   scatter   rows[i] += coefficient * vector[q]
//
// The forward pass is gather; the backward pass is dot and scatter on the cotangent. An entry's
// coefficient is its sample's weight times the share that the sampler gives its corner.
#pragma once

#include <variant>

#include "kernels/array.h"
#include "kernels/samplers.h"

namespace jaxdeform {

using AnySampler = std::variant<BilinearSampler, NearestSampler, PixelSampler, GridSampler,
                                ColumnSampler, IndexSampler<1>, IndexSampler<4>>;

// Coefficients of a sample: one for each corner or for each sibling.
template <typename Sampler>
constexpr int kTermsOf = Sampler::kCorners * Sampler::kSiblings;

struct Sampling {
  int64_t batch, rows, heads, channels, queries, samples;  // B, S, H, D, Q, N: all positive.

  Array data;         // [B, S, H, D]
  Array coordinates;  // [B, Q, H, N, axes], or [B, Q / queries_per_index, N, H] with heads last.
  Array weights;      // [B, Q, H, N], or [B, Q, siblings, N, H] with heads last. Absent: ones.
  Array mask;         // [B, Q] booleans. Absent: all true.
  Array vectors;      // [B, Q, V, H, D]: the result or its cotangent, in the data's type.

  template <typename Sampler>
  JD_INLINE int64_t VectorsPerQuery() const {
    return Sampler::kColumns ? samples : Sampler::kSiblings;
  }

  // In what follows, `query` is counted over the whole batch.
  JD_INLINE bool IsLive(int64_t query) const { return !mask || mask.As<uint8_t>()[query] != 0; }

  template <typename Sampler>
  JD_INLINE int64_t VectorAt(int64_t query, int64_t head) const {
    return (query * VectorsPerQuery<Sampler>() * heads + head) * channels;
  }

  template <typename Sampler>
  JD_INLINE int64_t SampleStride() const {
    return Sampler::kHeadsLast ? heads : 1;
  }

  template <typename Sampler>
  JD_INLINE int64_t WeightsAt(int64_t query, int64_t head, int sibling) const {
    if (Sampler::kHeadsLast) return (query * Sampler::kSiblings + sibling) * samples * heads + head;
    return (query * heads + head) * samples;
  }

  template <typename Sampler>
  JD_INLINE int64_t CoordinatesAt(const Sampler& sampler, int64_t query, int64_t head) const {
    if (Sampler::kHeadsLast) return sampler.CoordinatesOf(query) * samples * heads + head;
    return (query * heads + head) * samples * Sampler::kAxes;
  }
};

// The results of a backward pass, shaped as the operands are. Only those present are computed.
struct SamplingGradients {
  Array data, coordinates, weights;
};

// The gradients of one sample, from the dots of its terms.
template <typename M, typename Sampler>
struct SampleGradients {
  using Real = typename M::Real;
  using Index = typename M::Index;

  Real weight[Sampler::kSiblings] = {};
  Pair<Real> coordinates = {};

  JD_INLINE SampleGradients(const Sampler& sampler, Site<Index> site,
                            const Footprint<M, Sampler::kCorners>& footprint, Real first_weight,
                            Real (&dot)[kTermsOf<Sampler>]) {
    JD_UNROLL for (int term = 0; term < kTermsOf<Sampler>; ++term) {
      const int corner = term % Sampler::kCorners;
      // An infinite vector times the row of zeros is NaN, where nothing was to be read.
      dot[term] = footprint.row[corner] == ~Index{} ? Real{} : dot[term];
      weight[term / Sampler::kCorners] += footprint.share[corner] * dot[term];
    }
    if constexpr (Sampler::kCorners == 4) {
      const Pair<Real> slope = BilinearSlope(footprint.fraction, dot);
      coordinates = sampler.template PullBack<M>(
          Pair<Real>{slope.first * first_weight, slope.second * first_weight}, site);
    }
  }
};

}  // namespace jaxdeform
