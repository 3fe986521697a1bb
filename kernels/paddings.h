// Padding rules. Each extends one axis of an image to all integer coordinates.
//
// `Apply` maps each tap's pixel into [0, size), or marks the tap as out of bounds. It must do so
// for every possible input, because the kernels have no other bounds check.
#pragma once

#include "kernels/geometry.h"

namespace jaxdeform {

enum class Padding { kZeros, kBorder, kReflect, kMirror };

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
  JD_INLINE void Apply(Taps<Index, kTaps>& taps, Index size) const {
    // A NaN coordinate has been clamped to -kFar, so it is out of bounds here too.
    JD_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      taps.outside[tap] = AllBitsIf<Index>(taps.pixel[tap] >= size);
    }
  }
};

// a a (a b c d) d d
struct Border {
  template <typename M, typename Index, int kTaps>
  JD_INLINE void Apply(Taps<Index, kTaps>& taps, Index size) const {
    JD_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      const Index pixel = IsNegative(taps.pixel[tap]) ? Index{} : taps.pixel[tap];
      taps.pixel[tap] = pixel < size - 1u ? pixel : size - 1u;
    }
    taps.is_flat = AllBitsIf<Index>(taps.pixel[0] == taps.pixel[kTaps - 1]);
  }
};

// b a (a b c d) d c if the edge repeats, else c b (a b c d) c b. The size is positive.
struct Reflection {
  uint32_t edge_repeats;

  template <typename M, typename Index, int kTaps>
  JD_INLINE void Apply(Taps<Index, kTaps>& taps, Index size) const {
    const Index span = 2u * (size - 1u + edge_repeats), period = span == 0u ? span + 1u : span;
    JD_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      Index pixel = taps.pixel[tap];
      pixel = IsNegative(pixel) ? Index{} - pixel - edge_repeats : pixel;
      // The remainder is slow, so compute it only if some lane needs it, which is rare.
      if (M::Any(pixel >= period)) pixel = M::Remainder(pixel, period);
      taps.pixel[tap] = pixel < size ? pixel : period - pixel - edge_repeats;
    }
    taps.is_flat = AllBitsIf<Index>(size == 1u);
  }
};

// Selects the rule at run time, which avoids compiling each kernel four times. The branch is cheap
// because all samples take it the same way.
struct AnyPadding {
  Padding padding;

  template <typename M, typename Index, int kTaps>
  JD_INLINE void Apply(Taps<Index, kTaps>& taps, Index size) const {
    if (padding == Padding::kZeros) return Zeros().Apply<M>(taps, size);
    if (padding == Padding::kBorder) return Border().Apply<M>(taps, size);
    Reflection{padding == Padding::kReflect}.Apply<M>(taps, size);
  }
};

}  // namespace jaxdeform
