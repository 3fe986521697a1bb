// Padding rules. Each extends one axis of an image to all integer coordinates.
//
// `Apply` maps each tap's pixel into [0, size), or marks the tap as out of bounds. It must do so
// for every possible input, because the kernels have no other bounds check.
#pragma once

#include "kernels/geometry.h"

namespace jaxdeform {

enum class Padding { kZeros, kBorder, kReflect, kMirror, kWrap };

// The pixels that a sample reads along one axis.
template <typename Index, int kTaps>
struct Taps {
  Index pixel[kTaps];
  // All ones if the tap is out of bounds. For a NaN coordinate it is set before Apply.
  Index outside[kTaps];
  // All ones if every tap reads the same pixel, in which case the derivative is exactly zero.
  Index is_flat;
};

// 0 0 (a b c d) 0 0
struct Zeros {
  template <typename M, typename Index, int kTaps>
  JD_INLINE void Apply(Taps<Index, kTaps>& taps, Index size, int /*axis*/) const {
    // A NaN coordinate has been clamped to -kFar, so it is out of bounds here too.
    JD_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      taps.outside[tap] = AllBitsIf<Index>(taps.pixel[tap] >= size);
    }
  }
};

// a a (a b c d) d d
struct Border {
  template <typename M, typename Index, int kTaps>
  JD_INLINE void Apply(Taps<Index, kTaps>& taps, Index size, int /*axis*/) const {
    JD_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      const Index pixel = IsNegative(taps.pixel[tap]) ? Index{} : taps.pixel[tap];
      taps.pixel[tap] = pixel < size - 1u ? pixel : size - 1u;
    }
    taps.is_flat = AllBitsIf<Index>(taps.pixel[0] == taps.pixel[kTaps - 1]);
  }
};

// The three rules that repeat. The size is positive.
//   reflect  b a (a b c d) d c
//   mirror   c b (a b c d) c b
//   wrap     c d (a b c d) a b
struct Periodic {
  Padding rule;

  template <typename M, typename Index, int kTaps>
  JD_INLINE void Apply(Taps<Index, kTaps>& taps, Index size, int /*axis*/) const {
    const bool wraps = rule == Padding::kWrap;
    const uint32_t edge = rule != Padding::kMirror;
    const Index span = wraps ? size : 2u * (size - 1u + edge);
    const Index period = span == 0u ? span + 1u : span;
    JD_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      // Reflect a negative pixel about the first edge. A wrapped one is reflected back below.
      const Index signed_pixel = taps.pixel[tap];
      Index pixel = IsNegative(signed_pixel) ? Index{} - signed_pixel - edge : signed_pixel;
      // The remainder is slow, so compute it only if some lane needs it, which is rare.
      if (M::Any(pixel >= period)) pixel = M::Remainder(pixel, period);
      const Index reversed_from = wraps ? (IsNegative(signed_pixel) ? Index{} : size) : size;
      taps.pixel[tap] = pixel < reversed_from ? pixel : period - pixel - edge;
    }
    taps.is_flat = AllBitsIf<Index>(size == 1u);
  }
};

// Selects each axis's rule at run time, which avoids compiling each kernel many times. The branch
// is cheap because all samples take it the same way.
struct AnyPadding {
  Point<Padding> rules;

  template <typename M, typename Index, int kTaps>
  JD_INLINE void Apply(Taps<Index, kTaps>& taps, Index size, int axis) const {
    if (rules[axis] == Padding::kZeros) return Zeros().Apply<M>(taps, size, axis);
    if (rules[axis] == Padding::kBorder) return Border().Apply<M>(taps, size, axis);
    Periodic{rules[axis]}.Apply<M>(taps, size, axis);
  }
};

}  // namespace jaxdeform
