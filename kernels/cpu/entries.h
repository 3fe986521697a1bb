// A tile's entries, and the addresses of their rows.
#pragma once

#include "kernels/cpu/memory.h"
#include "kernels/cpu/simd.h"
#include "kernels/geometry.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

// Planes over a tile's samples, each [queries][samples][heads].
template <typename A>
struct Entries {
  int64_t queries, samples, heads, plane;
  int corners;
  const int32_t* row;    // [corners][plane]
  const A* coefficient;  // [terms][plane]

  int64_t size() const { return queries * samples * heads; }
};

// The rows of a run of heads. `spare` stands in for kNoRow: zeros to read, or a bin to add to.
template <typename T>
struct Rows {
  const T* data;
  int64_t stride, head_stride;
  const void* spare;
};

// Rows that are not side by side are fetched this far ahead, which covers the latency of memory.
constexpr int64_t kRowsAhead = 16;

// Where each entry's row is, as [corners][plane]. Working that out in the inner loops would take
// more instructions than their arithmetic does.
template <typename A>
class Addresses {
  using Words = Simd<double>;

 public:
  template <typename T>
  Address* Find(const Entries<A>& entries, Rows<T> rows) {
    // Zeros, because loops look past the end for something to prefetch.
    if (!buffer_.data()) buffer_.Zeros(entries.corners * entries.plane + kRowsAhead);
    Address* const addresses = buffer_.data();
    // Where each lane's head starts, until the pattern repeats.
    const int64_t period = entries.heads * Words::kLanes, size = entries.size();
    Address* const starts = starts_.Reserve(period);
    for (int64_t i = 0; i < period;) {
      for (int64_t head = 0; head < entries.heads; ++head) {
        starts[i++] = AddressOf(rows.data + head * rows.head_stride);
      }
    }
    for (int corner = 0; corner < entries.corners; ++corner) {
      const int32_t* const from = entries.row + corner * entries.plane;
      Address* const to = addresses + corner * entries.plane;
      for (int64_t first = 0; first < period; first += Words::kLanes) {
        const auto start = Words::LoadRaw(starts + first);
        for (int64_t i = first; i < size; i += period) {
          const auto row = Words::Load(from + i);
          const auto address = start + Words::MultiplyLow(row, rows.stride) * sizeof(T);
          Words::Store(to + i, row == ~Address{} ? AddressOf(rows.spare) : address);
        }
      }
    }
    return addresses;
  }

 private:
  Buffer<Address> buffer_, starts_;
};

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
