// PReLU: y = x if x > 0, else slope * x.
#pragma once

#include "kernels/array.h"

namespace jaxdeform {

struct Prelu {
  int64_t batch, outer, channels, inner;
  // The outer and inner axes are cut into this many parts. The caller adds up the parts' slope
  // sums, so their order is fixed and no sum grows long enough to lose precision.
  int64_t outer_parts, inner_parts;

  Array x;           // [B, outer, C, inner]
  Array slope;       // [B, C], in the wide type.
  Array cotangent;   // As x. Absent in the forward pass.
  Array result;      // As x: y, or x's gradient. May be absent in the backward pass.
  Array slope_sums;  // [B, outer_parts, C, inner_parts], in the wide type. May be absent.

  // A multiple of 8 elements, so that if a channel's run is 16-byte aligned, each part is too.
  JD_INLINE int64_t InnerPartLength() const { return RoundUp(CeilDiv(inner, inner_parts), 8); }
};

// Pass x as `through` to get the result, or the cotangent to get x's gradient.
template <typename Real>
JD_INLINE Real Rectify(Real x, Real slope, Real through) {
  return x > Real{} ? through : slope * through;
}

template <typename Real>
JD_INLINE Real SlopeGradient(Real x, Real cotangent) {
  return x > Real{} ? Real{} : x * cotangent;
}

}  // namespace jaxdeform
