// Prefetches the next tile's operands and results while the inner loops work on the current tile.
//
// One head's slices of those arrays are too far apart for the hardware prefetcher to detect a
// stream. Prefetching them all at once would fill every miss buffer and stall the thread, so they
// are prefetched one query at a time.
#pragma once

#include "kernels/cpu/simd.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

JD_INLINE void Prefetch(Address first, int64_t bytes) {
  for (Address line = first / kCacheLine * kCacheLine; line < first + bytes; line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
  asm("");  // Or GCC drops the calls of a function that only prefetches, as having no effect.
}

template <typename T>
JD_INLINE void Prefetch(const T* data, int64_t count) {
  Prefetch(AddressOf(data), count * sizeof(T));
}

class Lookahead {
 public:
  // Query i of the next tile needs `count` elements starting at `first + i * stride`. They may lie
  // past the array's end, since a prefetch never faults.
  void Add(Array array, int64_t first, int64_t stride, int64_t count) {
    if (!array) return;
    const int64_t width = ByteWidth(array.dtype);
    pieces_[size_++] = {AddressOf(array.data) + first * width, stride * width, count * width};
  }

  JD_INLINE void Fetch(int64_t query) const {
    for (int i = 0; i < size_; ++i) {
      Prefetch(pieces_[i].first + query * pieces_[i].stride, pieces_[i].bytes);
    }
  }

 private:
  struct Pieces {
    Address first;
    int64_t stride, bytes;
  };
  // Coordinates, weights, the gradients or tangents of both, and either four siblings' vectors or
  // one vector and the references.
  Pieces pieces_[8];
  int size_ = 0;
};

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
