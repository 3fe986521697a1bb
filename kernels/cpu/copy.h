// Copies numbers from one float type to another.
#pragma once

#include "kernels/cpu/simd.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

// Convert, with the processor's instructions for float16.
template <typename To, typename From>
JD_INLINE To ConvertOne(From x) {
#if defined(__AVX2__)
  if constexpr (std::is_same_v<From, Float16>) return Convert<To>(_cvtsh_ss(x.bits));
  if constexpr (std::is_same_v<To, Float16> && std::is_same_v<From, float>) {
    return {uint16_t(_mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set_ss(x), 0)))};
  }
#endif
  return Convert<To>(x);
}

// Converts fewer elements than a vector of kBytes holds, with two shorter ones that overlap.
template <typename A, int kBytes, typename From, typename To>
JD_INLINE void CopyShort(const From* from, To* to, int64_t count) {
  if constexpr (kBytes > 16 && sizeof(A) == 4 && sizeof(From) < 8 && sizeof(To) < 8) {
    using S = Simd<A, kBytes / 2>;
    if (count < S::kLanes) return CopyShort<A, kBytes / 2>(from, to, count);
    S::Store(to, S::Load(from));
    S::Store(to + count - S::kLanes, S::Load(from + count - S::kLanes));
  } else {
    for (int64_t i = 0; i < count; ++i) {
      to[i] = ConvertOne<To>(from[i]);
      asm("");  // Or the compiler adds vector loops that never run.
    }
  }
}

// Converts `count` elements, by way of A.
template <typename A, typename From, typename To>
JD_INLINE void Copy(const From* from, To* to, int64_t count) {
  using S = Simd<A>;
  if (count < S::kLanes) return CopyShort<A, kVectorBytes>(from, to, count);
  const int64_t last = count - S::kLanes;  // The last vector may overlap the one before.
  for (int64_t i = 0; i < last; i += S::kLanes) {
    S::Store(to + i, S::Load(from + i));
    asm("");  // Or the loop becomes a call to memcpy, which is slow for a row this short.
  }
  S::Store(to + last, S::Load(from + last));
}

// Converts `rows` strided rows of `columns` elements. For rows that are shorter than any vector.
template <typename From, typename To>
JD_INLINE void CopyByColumns(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                             int64_t rows, int64_t columns) {
  for (int64_t column = 0; column < columns; ++column) {
    for (int64_t row = 0; row < rows; ++row) {
      to[row * to_stride + column] = ConvertOne<To>(from[row * from_stride + column]);
      asm("");  // As in CopyShort.
    }
  }
}

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
