// The problem that every op but PReLU poses: a sparse matrix times rows of channels.
//
//   gather    vector[q] = sum over the query's entries of  coefficient * rows[i]
//   dot       <vector[q], rows[i]>  for each entry, which gives the weights' and coordinates'
//             gradients
//   scatter   rows[i] += coefficient * vector[q]
//
// The forward pass is gather; the backward pass is dot and scatter on the cotangent. An entry's
// coefficient is its sample's weight times its corner's interpolation weight. The tangent
// pass is the gather's derivative:
//
//   vector[q] = sum over entries of  coefficient * rows'[i] + coefficient' * rows[i]
#pragma once

#include "kernels/array.h"
#include "kernels/broadcast.h"
#include "kernels/references.h"
#include "kernels/samplers.h"

namespace jaxdeform {

enum class Direction { kForward, kTangent, kBackward };

// What each of the result's vectors belongs to.
enum class VectorPer {
  kQuery,    // Its samples are summed.
  kSample,   // Nothing is summed: the vectors are a convolution's columns.
  kSibling,  // Four siblings read the same rows, each with different weights.
};

JD_INLINE constexpr int SiblingsOf(VectorPer vector_per) {
  return vector_per == VectorPer::kSibling ? 4 : 1;
}

// How the samples lie in memory.
struct Layout {
  VectorPer vector_per = VectorPer::kQuery;
  // Weights are [B, Q, H, N] and coordinates [B, Q, H, N, rank]. With the heads last, they are
  // [B, Q, siblings, N, H] and [B, Q / queries_per_index, N, H].
  bool heads_last = false;
  int64_t queries_per_index = 1;
};

struct Sampling {
  int64_t batch, rows, heads, channels, queries, samples;  // B, S, H, D, Q, N: all positive.
  int rank;                                                // Coordinates of a sample.
  Layout layout;

  Array data;         // [B, S, H, D]
  Array coordinates;  // See Layout.
  Array weights;      // See Layout. Absent: every weight is 1.
  Array mask;         // [B, Q] booleans. Absent: all true.
  Array vectors;      // [B, Q, V, H, D]: the result or its cotangent, in the data's type.

  // The fused ops' two hooks. With references, the coordinates are offsets from those. With logits,
  // the weights are their softmax over the N samples.
  References references;
  bool weights_are_logits;

  // The data may have fewer examples than B, and so may its gradient or tangent. Examples that
  // share a gradient all add to it.
  Broadcast data_example, derivative_example;

  JD_INLINE int siblings() const { return SiblingsOf(layout.vector_per); }
  JD_INLINE int64_t VectorsPerQuery() const {
    return layout.vector_per == VectorPer::kSample ? samples : siblings();
  }
  JD_INLINE int64_t SampleStride() const { return layout.heads_last ? heads : 1; }

  // In what follows, `query` is counted over the whole batch.
  JD_INLINE bool IsLive(int64_t query) const { return !mask || mask.As<uint8_t>()[query] != 0; }

  JD_INLINE int64_t VectorAt(int64_t query, int64_t head) const {
    return (query * VectorsPerQuery() * heads + head) * channels;
  }

  JD_INLINE int64_t WeightsAt(int64_t query, int64_t head, int sibling = 0) const {
    if (layout.heads_last) return (query * siblings() + sibling) * samples * heads + head;
    return (query * heads + head) * samples;
  }

  JD_INLINE int64_t CoordinatesAt(int64_t query, int64_t head) const {
    if (layout.heads_last) return query / layout.queries_per_index * samples * heads + head;
    return (query * heads + head) * samples * rank;
  }
};

// The gradients or the tangents of the operands, each shaped as its operand.
struct SamplingDerivatives {
  Array data, coordinates, weights, references;

  JD_INLINE bool OfLocations() const { return coordinates || references; }
  JD_INLINE bool OfCoefficients() const { return OfLocations() || weights; }
  JD_INLINE explicit operator bool() const { return data || OfCoefficients(); }
};

// A backward pass computes only the gradients that are present.
using SamplingGradients = SamplingDerivatives;
// Each has its operand's type. An absent one is zero, and its term is left out: it must not meet an
// infinite row.
using SamplingTangents = SamplingDerivatives;

struct SamplingPass {
  Direction direction;
  Sampling problem;
  AnyMap map;
  SamplingGradients gradients;  // Of a backward pass, which reads `problem.vectors`.
  SamplingTangents tangents;    // Of a tangent pass, which writes `problem.vectors`.
};

}  // namespace jaxdeform
