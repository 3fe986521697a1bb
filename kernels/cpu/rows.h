// Copies rows between arrays of any dtype and width, and padded buffers of the accumulation type A.
#pragma once

#include <algorithm>

#include "kernels/cpu/copy.h"
#include "kernels/cpu/products.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

template <typename A>
bool IsUsableInPlace(Array array, int64_t channels, DType of_loops = kDTypeOf<A>) {
  return array.dtype == of_loops && channels == PaddedWidth<A>(channels);
}

// Whether the inner loops can read the data's rows in place, without a copy.
template <typename A>
bool IsReadInPlace(Array data, int64_t channels, DType of_loops) {
  return IsUsableInPlace<A>(data, channels, of_loops) ||
         (IsReadAsFour<A>(channels) && data.dtype == DType::kFloat32);
}

// Converts a row, and pads it with zeros to PaddedWidth.
template <typename A, typename T>
JD_INLINE void ReadRow(const T* from, A* to, int64_t channels) {
  using S = Simd<A>;
  const int64_t bytes = channels * sizeof(A);
  if (bytes <= 16) {
    if (channels == 3) to[3] = 0;
  } else if (bytes <= 32 && kVectorBytes > 32) {
    std::fill_n(to, 32 / sizeof(A), A{});
  } else if (channels % S::kLanes) {
    S::Store(to + channels / S::kLanes * S::kLanes, typename S::Real{});
  }
  Copy<A>(from, to, channels);
}

// How many of `count` rows of three or four channels can each be copied as one vector of four
// floats. That vector may extend into the following row, so the last row could overrun the array.
template <typename A>
int64_t RowsMovedAsFour(int64_t count, int64_t channels) {
  return std::is_same_v<A, float> && channels <= 4 ? Max(count - 1, 0) : 0;
}

// Copies `count` rows of an array, starting at element `first`, and pads each with zeros. If the
// rows are contiguous in both the source and the destination, they are copied without padding.
template <typename A>
[[gnu::noinline]] void ReadRows(Array array, int64_t first, int64_t stride, int64_t count,
                                int64_t channels, A* to, int64_t to_stride) {
  using Four = Simd<float, 16>;
  VisitFloats(array, [=](const auto* from) {
    from += first;
    if (stride == channels && to_stride == channels) return Copy<A>(from, to, count * channels);
    if (channels <= 2) return CopyByColumns(from, stride, to, to_stride, count, channels);
    const int64_t quick = RowsMovedAsFour<A>(count, channels);
    const Four::Index in_row = Four::FirstLanes(channels);
    for (int64_t i = 0; i < quick; ++i) {
      const auto bits = BitCast<Four::Index>(Four::Load(from + i * stride));
      Four::Store(to + i * to_stride, BitCast<Four::Real>(bits & in_row));
    }
    for (int64_t i = quick; i < count; ++i) {
      if (i + kRowsAhead < count) Prefetch(from + (i + kRowsAhead) * stride, channels);
      ReadRow(from + i * stride, to + i * to_stride, channels);
    }
  });
}

template <typename A>
[[gnu::noinline]] void WriteRows(Array array, int64_t first, int64_t stride, int64_t count,
                                 int64_t channels, const A* from, int64_t from_stride) {
  using Four = Simd<float, 16>;
  VisitFloats(array, [=](auto* to) {
    to += first;
    if (stride == channels && from_stride == channels) return Copy<A>(from, to, count * channels);
    if (channels <= 2) return CopyByColumns(from, from_stride, to, stride, count, channels);
    // A four-float store may run past a row's end, but the next row's store overwrites that.
    const int64_t quick = stride == channels ? RowsMovedAsFour<A>(count, channels) : 0;
    for (int64_t i = 0; i < quick; ++i) {
      Four::Store(to + i * stride, Four::Load(from + i * from_stride));
    }
    for (int64_t i = quick; i < count; ++i) {
      if (i + kRowsAhead < count) Prefetch(to + (i + kRowsAhead) * stride, channels);
      Copy<A>(from + i * from_stride, to + i * stride, channels);
    }
  });
}

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
