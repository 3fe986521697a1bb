// Broadcasting along batch axes, as in NumPy, for data that `vmap` leaves unmapped.
#pragma once

#include "kernels/divisor.h"

namespace jaxdeform {

// Maps an example of the flattened batch to the example of a smaller array that serves it. The
// default is an array with the whole batch.
struct Broadcast {
  // A run of neighbouring batch axes along which the array has size 1. It holds `repeats` indices,
  // and the axes after it hold `inner`.
  struct Gap {
    Divisor repeats, inner;
  };
  static constexpr int kMaxGaps = 4;

  int gap_count = 0;
  Gap gaps[kMaxGaps];  // The outermost first. With any, the batch has fewer than 2^32 examples.

  JD_INLINE explicit operator bool() const { return gap_count > 0; }

  // Each gap turns the index [outer, repeat, inner] into [outer, inner].
  template <typename Count>
  JD_INLINE Count operator[](Count example) const {
    JD_NO_UNROLL for (int i = 0; i < gap_count; ++i) {
      uint32_t inner = example, repeat = gaps[i].inner.Divide(inner);
      example = gaps[i].repeats.Divide(repeat) * uint32_t(gaps[i].inner.value()) + inner;
    }
    return example;
  }

  // How many examples from `first` on, at most `wanted`, map to consecutive examples of the array.
  int64_t Consecutive(int64_t first, int64_t wanted) const {
    if (gap_count == 0) return wanted;
    const int64_t inner = gaps[gap_count - 1].inner.value();
    return Min(wanted, inner - first % inner);
  }
};

}  // namespace jaxdeform
