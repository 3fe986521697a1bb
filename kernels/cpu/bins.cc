#include "kernels/cpu/bins.h"

#include <algorithm>
#include <numeric>

#include "kernels/cpu/copy.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {
namespace {

int FloorLog2(int64_t x) { return 63 - __builtin_clzll(Max(x, 1)); }

// Writes one head's updates from `next` on, and returns the new end. To avoid a branch, every entry
// is stored, and `next` advances only past those that are in bounds.
template <int kStep, int kSiblings, typename A>
Update<A>* Append(Update<A>* next, const Entries<A> entries, int64_t head,
                  const typename List<A>::Numbering numbering, bool has_columns) {
  const int64_t run = (has_columns ? 1 : entries.samples) * entries.heads;
  const int64_t length = entries.samples * entries.heads;
  for (int64_t query = 0, first = head; query < entries.queries; ++query) {
    uint32_t vector = numbering.of_query[query];
    for (const int64_t end = first + length; first < end; first += run) {
      for (int step = 0; step < entries.corners; step += kStep) {
        for (int64_t i = first; i < first + run; i += entries.heads) {
          JD_UNROLL for (int term = 0; term < kStep * kSiblings; ++term) {
            const int32_t row = entries.row[(step + term % kStep) * entries.plane + i];
            *next = {numbering.first_row + uint32_t(row) * numbering.row_stride,
                     vector + term / kStep * numbering.vector_stride,
                     entries.coefficient[(step + term) * entries.plane + i]};
            next += row != kNoRow;
          }
        }
      }
      vector += numbering.vector_stride;
    }
  }
  return next;
}

// row[c] += coefficient * vector[c], for c in [0, count). This never touches an element past the
// row's end, which may belong to another thread.
template <int kBytes, typename A, typename T>
JD_INLINE void AddScaled(A* row, A coefficient, const T* vector, int64_t count) {
  using S = Simd<A, kBytes>;
  for (; count >= S::kLanes; count -= S::kLanes, row += S::kLanes, vector += S::kLanes) {
    S::Store(row, S::Load(row) + S::Broadcast(coefficient) * S::Load(vector));
  }
  if (count == 0) return;
  if constexpr (kBytes > 16) {
    AddScaled<kBytes / 2>(row, coefficient, vector, count);
  } else {
    JD_UNROLL for (int i = 0; i < S::kLanes - 1; ++i) {
      if (i < count) row[i] += coefficient * ConvertOne<A>(vector[i]);
    }
  }
}

}  // namespace

template <typename A>
void List<A>::Add(const Entries<A>& entries, int64_t head, const Numbering& numbering) {
  Update<A>* const first = updates_.Reserve(capacity_);
  const int step = StepOf(entries.corners);
  const auto append = vector_per_ == VectorPer::kSibling ? Append<1, 4, A>
                      : step == 4                        ? Append<4, 1, A>
                      : step == 2                        ? Append<2, 1, A>
                                                         : Append<1, 1, A>;
  size_ =
      append(first + size_, entries, head, numbering, vector_per_ == VectorPer::kSample) - first;
}

template <typename A>
Bins<A>::Bins(const Binning& binning, int64_t rows, int64_t channels, int threads)
    : capacity_(binning.capacity), channels_(channels) {
  const int64_t row_bytes = channels * sizeof(A);
  if (binning.in_ranges) {
    // Size a range so that its sums stay in L2, with at least two ranges per thread. Ranges grow
    // beyond that if the table of bin starts would otherwise be larger than the lists.
    constexpr int64_t kRangeBytes = 256 << 10, kFewestRanges = 256;
    const int64_t most_ranges = Max(capacity_ / 8, kFewestRanges);
    shift_ = FloorLog2(Min(kRangeBytes / row_bytes, rows / (2 * threads)));
    shift_ = Max(shift_, FloorLog2(rows / most_ranges));
    count_ = CeilDiv(rows, int64_t{1} << shift_);
  } else {
    // Fibonacci hashing: multiplying by 2^32 / (golden ratio) spreads any run of consecutive row
    // groups evenly over the bins.
    constexpr int64_t kGroupBytes = 512;
    const int bits = FloorLog2(4 * threads);
    shift_ = FloorLog2(kGroupBytes / row_bytes);
    factor_ = 0x9e3779b1u;
    drop_ = 32 - bits;
    count_ = int64_t{1} << bits;
  }
  table_stride_ = RoundUp(count_ + 2, kCacheLine / sizeof(int64_t));
  updates_.Reserve(binning.lists * capacity_);
  starts_.Reserve(binning.lists * table_stride_);
}

template <typename A>
void Bins<A>::Sort(int64_t list, List<A>& updates) {
  const auto bin_of = [shift = shift_, factor = factor_, drop = drop_](const Update<A>& update) {
    return (update.row >> shift) * factor >> drop;
  };
  // Counting sort: count into starts[b + 2], prefix-sum, then place by starts[b + 1]++. Afterwards,
  // bin b is [starts[b], starts[b + 1]).
  int64_t* const starts = starts_.data() + list * table_stride_;
  std::fill_n(starts, count_ + 2, 0);
  for (const Update<A>& update : updates) ++starts[bin_of(update) + 2];
  std::partial_sum(starts, starts + count_ + 2, starts);
  Update<A>* const sorted = updates_.data() + list * capacity_;
  for (const Update<A>& update : updates) sorted[starts[bin_of(update) + 1]++] = update;
  updates.Clear();
}

template <typename A>
void Bins<A>::Add(int64_t bin, int64_t lists, const Operands& operands) const {
  VisitFloats(operands.vectors, [&, args = operands, channels = channels_](const auto* vectors) {
    for (int64_t list = 0; list < lists; ++list) {
      const int64_t* const start = starts_.data() + list * table_stride_ + bin;
      const Update<A>* const updates = updates_.data() + list * capacity_;
      if (list + 1 < lists) __builtin_prefetch(updates + capacity_ + start[table_stride_]);
      // sums[row] += coefficient * vectors[vector]
      for (int64_t i = start[0], end = start[1]; i < end; ++i) {
        const Update<A> update = updates[i];
        AddScaled<kVectorBytes>(args.sums + (update.row - args.first_row) * args.row_stride,
                                update.coefficient, vectors + update.vector * args.vector_stride,
                                channels);
      }
    }
  });
}

template class List<float>;
template class List<double>;
template class Bins<float>;
template class Bins<double>;

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
