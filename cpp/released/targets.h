// The targets of earlier releases, which exported programs still call. Each call is rewritten as
// one of the current version, and so runs today's kernels.
#pragma once

#include <limits>

#include "cpp/ops.h"

namespace jaxdeform::released {

using OpAndVersion = std::pair<std::string_view, int>;

#define JD_RELEASED_OPS                                                                         \
  {"deform_attention", 1}, {"deform_attention", 2}, {"geometric_kernel_attention", 1},          \
      {"geometric_kernel_attention", 2}, {"deform_aggregate", 1}, {"deform_aggregate", 2},      \
      {"deform_conv", 1}, {"deform_conv", 2}, {"quadtree_score", 1}, {"quadtree_aggregate", 1}, \
      {"sample", 1}, {"prelu", 1}

constexpr OpAndVersion kCpuTargets[] = {JD_RELEASED_OPS};
constexpr OpAndVersion kGpuTargets[] = {
    JD_RELEASED_OPS, {"sorted_scatter", 1}, {"sorted_scatter", 2}};

inline void Upgrade(Call& call) {
  Target& target = call.target;
  // The suffix was only a label, and the operands told the direction. A tangent pass with no
  // tangents is the forward pass.
  const bool is_backward = bool(call.OptionalOperand("cotangent"));
  target.direction = is_backward            ? Direction::kBackward
                     : target.op == "prelu" ? Direction::kForward
                                            : Direction::kTangent;
  // The scores were the weights' gradient of an aggregation.
  if (target.op == "quadtree_score") target.op = "quadtree_aggregate";
  // Version 1 of the ops on windows had two axes, and gave only the widths.
  if (target.version == 1 && (target.op == "deform_conv" || target.op == "deform_aggregate")) {
    constexpr int64_t kAnyHeight = std::numeric_limits<int32_t>::max();
    call.attributes["output"] = Shape{kAnyHeight, call.Size("output_width")};
    call.attributes["window"] = Shape{kAnyHeight, call.Size("window_width")};
  }
}

}  // namespace jaxdeform::released
