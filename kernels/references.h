// Fused attention's reference points, which turn the offsets of a linear layer into locations:
//
//   location = centre + offset * step
//   step     = 1 / (the level's size)                     around a point
//            = (the box's size) * offset_scale / points   inside a box
#pragma once

#include "kernels/array.h"
#include "kernels/coordinate_maps.h"

namespace jaxdeform {

// A step of the chain rule. A sample that an infinite offset or size has sent outside has zero
// gradients, and not NaN.
template <typename T>
JD_INLINE T Chain(T gradient, T factor) {
  return gradient == 0 ? T{} : gradient * factor;
}

struct References {
  Array array;  // [B, Q, R, rank] centres, or [B, Q, R, 2 * rank] centres and sizes. May be absent.
  Divisor count;  // R: one, one for each level, or the number of anchors.
  int width;      // The size of the last axis.
  bool are_boxes;
  bool are_anchors;                       // Point p of every level belongs to reference p % R.
  double box_scales[Levels::kMaxStatic];  // offset_scale / points, for each level.

  JD_INLINE explicit operator bool() const { return bool(array); }

  // The number of elements that one query has.
  JD_INLINE int64_t Length() const { return count.value() * width; }

  // Which of a query's references serves a sample.
  JD_INLINE uint32_t IndexOf(const Levels& map, int level, uint32_t sample) const {
    if (!are_anchors) return uint32_t(count.value()) == 1 ? 0 : level;
    uint32_t point = sample - map.FirstSample(level);
    count.Divide(point);
    return point;
  }
};

}  // namespace jaxdeform
