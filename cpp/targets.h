// The ops that have custom calls. Each has a target for each direction.
#pragma once

#include "cpp/ops.h"

namespace jaxdeform {

// The kernel that an op's forward and tangent passes run. A gather's backward pass is one call,
// which takes the dots and scatters. The backward pass of a scatter or a dot makes up to two calls:
// a gather for the vectors' gradient, and one call for the other gradients.
enum class Primal { kGather, kScatter, kDot };

// Which kernels an op has, besides or instead of those in kernels/sampling.h.
enum class Family {
  kSampling,
  kLabels,       // With the attribute "fill", the CPU copies labels.
  kBoxes,        // With the operand "boxes", the CPU pools them.
  kConvolution,  // The CPU multiplies the columns too.
  kPrelu,
};

struct Op {
  std::string_view name;
  SamplingPass (*read)(const Call&);
  Family family = Family::kSampling;
  Primal primal = Primal::kGather;
};

inline constexpr Op kOps[] = {
    {"deform_attention", ReadAttention},
    {"fused_deform_attention", ReadFusedAttention},
    {"geometric_kernel_attention", ReadGeometricAttention},
    {"deform_aggregate", ReadAggregation},
    {"deform_conv", ReadColumns, Family::kConvolution},
    {"sample", ReadPixels, Family::kLabels},
    {"splat", ReadPixels, Family::kSampling, Primal::kScatter},
    {"local_correlation", ReadPixels, Family::kSampling, Primal::kDot},
    {"roi_align", ReadPixels, Family::kBoxes},
    // The scores are dots, but their calls name the buffers as a gather's do: see the reader.
    {"quadtree_score", ReadQuadTreeScores},
    {"quadtree_aggregate", ReadQuadTreeAggregation},
    {"prelu", nullptr, Family::kPrelu},
};

inline const Op& FindOp(std::string_view name) {
  for (const Op& op : kOps) {
    if (op.name == name) return op;
  }
  throw std::invalid_argument("there is no op " + std::string(name));
}

}  // namespace jaxdeform
