// A tile's entries, and the addresses of their rows. An entry is one corner of one sample: the row
// that it reads, and the coefficient that multiplies that row.
#pragma once

#include "kernels/cpu/memory.h"
#include "kernels/cpu/simd.h"
#include "kernels/geometry.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

// The loops take a sample's corners this many at a time. `corners` is always a power of two.
constexpr int StepOf(int corners) { return Min(corners, 4); }

// A tile's entries as a structure of arrays. Each plane is [queries][samples][heads], and
// consecutive planes are `plane` elements apart.
template <typename A>
struct Entries {
  int64_t queries, samples, heads, plane;
  int corners;
  const int32_t* row;    // [corners][plane]
  const A* coefficient;  // [terms][plane]

  int64_t size() const { return queries * samples * heads; }
};

// The rows of consecutive heads. An out-of-bounds corner (kNoRow) uses `spare` instead: a row of
// zeros when reading, or a dummy row that absorbs the updates when scattering.
template <typename T>
struct Rows {
  const T* data;
  int64_t stride, head_stride;
  const void* spare;
};

// The prefetch distance for rows that are not contiguous, chosen to cover memory latency.
constexpr int64_t kRowsAhead = 16;

// Precomputes the address of each entry's row, as [corners][plane]. Computing addresses in the
// inner loops would take more instructions than their arithmetic does.
template <typename A>
class Addresses {
  using Words = Simd<double>;

 public:
  template <typename T>
  Address* Find(const Entries<A>& entries, Rows<T> rows) {
    // Zero the buffer, because prefetching loops read up to kRowsAhead addresses past the end.
    if (!buffer_.data()) buffer_.Zeros(entries.corners * entries.plane + kRowsAhead);
    Address* const addresses = buffer_.data();
    // The base address of each lane's head. The pattern has a period of heads * kLanes entries.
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
          // address = row == kNoRow ? spare : the head's base + row * stride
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
