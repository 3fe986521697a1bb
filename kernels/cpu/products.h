// The inner loops: gather, dot and scatter over a tile of entries.
//
// They see nothing but whole vectors of the wide type; staging.h sees to that. Each takes a block
// of channels that fits in registers through all of the tile's entries.
#pragma once

#include "kernels/cpu/memory.h"
#include "kernels/cpu/simd.h"
#include "kernels/sampling.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

// A tile's entries in one head, as planes over its queries * samples samples.
template <typename A>
struct Entries {
  int64_t queries, samples, plane;
  int64_t step;          // From one sample to the next: the heads that share the planes.
  const int32_t* row;    // [corners][plane]
  const A* coefficient;  // [terms][plane]

  int64_t size() const { return queries * samples; }
};

// One head's rows, `stride` apart. `spare` stands in for kNoRow: zeros to read, or a bin to add to.
template <typename A>
struct Rows {
  const A* data;
  int64_t stride;
  const A* spare;
};

// An integer, so that vectors can hold it.
using Address = uint64_t;
inline Address AddressOf(const void* row) { return reinterpret_cast<uintptr_t>(row); }

// Where each entry's row is, as [corners][plane] with a step of 1. Working that out in the inner
// loops would take more instructions than their arithmetic does.
template <typename A>
class Addresses {
 public:
  Address* Reserve(const Entries<A>& entries, int corners) {
    return buffer_.Reserve(corners * entries.plane);
  }

  const Address* Find(const Entries<A>& entries, int corners, Rows<A> rows) {
    using Words = Simd<double>;
    Address* const addresses = Reserve(entries, corners);
    const Address data = AddressOf(rows.data), spare = AddressOf(rows.spare);
    const int64_t size = entries.size(), step = entries.step;
    for (int corner = 0; corner < corners; ++corner) {
      const int32_t* row = entries.row + corner * entries.plane;
      Address* const to = addresses + corner * entries.plane;
      if (step == 1 && rows.stride >> 32 == 0) {
        for (int64_t i = 0; i < size; i += Words::kLanes) {
          const auto own = Words::Load(row + i);
          const auto address = data + Words::MultiplyLow(own, rows.stride) * sizeof(A);
          Words::Store(to + i, own == ~Address{} ? spare : address);
        }
      } else {
        for (int64_t i = 0; i < size; ++i, row += step) {
          const Address address = data + *row * rows.stride * sizeof(A);
          to[i] = *row == kNoRow ? spare : address;
        }
      }
    }
    return addresses;
  }

 private:
  Buffer<Address> buffer_;
};

// The vectors of a tile's queries: where each query's start, and how far apart they are.
template <typename A>
struct Vectors {
  A* const* of_query;
  int64_t stride;
};

// Calls f(first channel, vectors) over blocks of at most kLimit vectors that cover `channels`.
template <typename A, int kLimit, typename F>
JD_INLINE void ForEachBlock(int64_t channels, F f) {
  constexpr int kLanes = Simd<A>::kLanes;
  int64_t channel = 0;
  const auto take = [&](auto vectors) {
    if constexpr (vectors <= kLimit) {
      for (; CeilDiv(channels - channel, kLanes) >= vectors; channel += vectors * kLanes) {
        f(channel, vectors);
      }
    }
  };
  take(std::integral_constant<int, 8>{});
  take(std::integral_constant<int, 4>{});
  take(std::integral_constant<int, 3>{});
  take(std::integral_constant<int, 2>{});
  take(std::integral_constant<int, 1>{});
}

// The three loops, for all samplers with the same corners, siblings and columns.
template <typename A, int kCorners, int kSiblings, bool kColumns>
struct Products {
  using S = Simd<A>;
  using Real = typename S::Real;
  static constexpr int kLanes = S::kLanes, kTerms = kCorners * kSiblings;

  static void Gather(Entries<A> entries, const Address* rows, Vectors<A> vectors,
                     int64_t channels) {
    ForEachBlock<A, kRegisters / 2 / kSiblings>(channels, [&](int64_t channel, auto width) {
      GatherBlock<width>(entries, rows, vectors, channel);
    });
  }

  // Adds to dots[sample * step][term], which has room for three more samples than the tile has.
  static void Dot(Entries<A> entries, const Address* rows, Vectors<A> vectors, int64_t channels,
                  A* dots) {
    ForEachBlock<A, 8>(channels, [&](int64_t channel, auto width) {
      DotBlock<width>(entries, rows, vectors, channel, dots);
    });
  }

  // Only the channels from `first` on, so that threads can share a row between them.
  static void Scatter(Entries<A> entries, const Address* rows, Vectors<A> vectors, int64_t channels,
                      int64_t first = 0) {
    ForEachBlock<A, kRegisters / 2 / kSiblings>(channels, [&](int64_t channel, auto width) {
      ScatterBlock<width>(entries, rows, vectors, first + channel);
    });
  }

 private:
  // Calls f(first sample, end, vector) for each run of samples that share their vectors.
  template <typename F>
  static JD_INLINE void ForEachRun(Entries<A> entries, Vectors<A> vectors, int64_t channel, F f) {
    for (int64_t query = 0, i = 0; query < entries.queries; ++query, i += entries.samples) {
      A* vector = vectors.of_query[query] + channel;
      if constexpr (kColumns) {
        for (int64_t n = 0; n < entries.samples; ++n) {
          f(i + n, i + n + 1, vector + n * vectors.stride);
        }
      } else {
        f(i, i + entries.samples, vector);
      }
    }
  }

  // Only indices come with their heads last, and a constant step frees a register.
  static JD_INLINE int64_t Step(const Entries<A>& entries) {
    return kCorners == 1 ? entries.step : 1;
  }

  static JD_INLINE A* Row(const Entries<A>& entries, const Address* rows, int corner, int64_t i) {
    return reinterpret_cast<A*>(rows[corner * entries.plane + i]);
  }

  static JD_INLINE Real Coefficient(const Entries<A>& entries, int term, int64_t i) {
    return S::Broadcast(entries.coefficient[term * entries.plane + i * Step(entries)]);
  }

  template <int kWidth>
  static JD_INLINE void LoadVectors(const A* from, int64_t stride, Real (&to)[kSiblings][kWidth]) {
    JD_UNROLL for (int s = 0; s < kSiblings; ++s) {
      JD_UNROLL for (int v = 0; v < kWidth; ++v) to[s][v] = S::Load(from + s * stride + v * kLanes);
    }
  }

  template <int kWidth>
  [[gnu::noinline, gnu::flatten]] static void GatherBlock(Entries<A> entries, const Address* rows,
                                                          Vectors<A> vectors, int64_t channel) {
    // Eight sums in flight hide a multiply-add's latency; narrow rows split theirs by corner.
    constexpr int kSums = kSiblings > 1 ? kSiblings : kColumns ? 1 : Min(kCorners, 8 / kWidth);
    ForEachRun(entries, vectors, channel, [&](int64_t begin, int64_t end, A* vector) {
      Real sum[kSums][kWidth] = {};
      for (int64_t i = begin; i < end; ++i) {
        JD_UNROLL for (int term = 0; term < kTerms; ++term) {
          const A* row = Row(entries, rows, term % kCorners, i) + channel;
          const Real coefficient = Coefficient(entries, term, i);
          JD_UNROLL for (int v = 0; v < kWidth; ++v) {
            sum[term % kSums][v] += coefficient * S::Load(row + v * kLanes);
          }
        }
      }
      JD_UNROLL for (int v = 0; v < kWidth; ++v) {
        JD_UNROLL for (int k = kSiblings; k < kSums; ++k) sum[0][v] += sum[k][v];
        JD_UNROLL for (int s = 0; s < kSiblings; ++s) {
          S::Store(vector + s * vectors.stride + v * kLanes, sum[s][v]);
        }
      }
    });
  }

  template <int kWidth>
  [[gnu::noinline, gnu::flatten]] static void DotBlock(Entries<A> entries, const Address* rows,
                                                       Vectors<A> vectors, int64_t channel,
                                                       A* dots) {
    ForEachRun(entries, vectors, channel, [&](int64_t begin, int64_t end, const A* from) {
      Real vector[kSiblings][kWidth];
      LoadVectors(from, vectors.stride, vector);
      // Lanes are added up four dots at a time: a sample's terms, or four samples of one term.
      for (int64_t i = begin; i < end; i += 4 / kTerms) {
        Real sum[4] = {};
        JD_UNROLL for (int k = 0; k < 4; ++k) {
          if (kTerms == 1 && i + k >= end) break;
          const A* row = Row(entries, rows, k % kCorners, i + k / kTerms) + channel;
          sum[k] = vector[k % kSiblings][0] * S::Load(row);
          JD_UNROLL for (int v = 1; v < kWidth; ++v) {
            sum[k] += vector[k % kSiblings][v] * S::Load(row + v * kLanes);
          }
        }
        if (kTerms == 4 || Step(entries) == 1) {
          S::AddLaneSums(sum, dots + i * Step(entries) * kTerms);
        } else {
          A totals[4] = {};
          S::AddLaneSums(sum, totals);
          JD_UNROLL for (int k = 0; k < 4; ++k) dots[(i + k) * entries.step] += totals[k];
        }
      }
    });
  }

  template <int kWidth>
  [[gnu::noinline, gnu::flatten]] static void ScatterBlock(Entries<A> entries, const Address* rows,
                                                           Vectors<A> vectors, int64_t channel) {
    ForEachRun(entries, vectors, channel, [&](int64_t begin, int64_t end, const A* from) {
      Real vector[kSiblings][kWidth];
      LoadVectors(from, vectors.stride, vector);
      for (int64_t i = begin; i < end; ++i) {
        JD_UNROLL for (int corner = 0; corner < kCorners; ++corner) {
          A* row = Row(entries, rows, corner, i) + channel;
          Real coefficient[kSiblings];
          JD_UNROLL for (int s = 0; s < kSiblings; ++s) {
            coefficient[s] = Coefficient(entries, corner + s, i);
          }
          JD_UNROLL for (int v = 0; v < kWidth; ++v) {
            Real sum = S::Load(row + v * kLanes);
            JD_UNROLL for (int s = 0; s < kSiblings; ++s) sum += coefficient[s] * vector[s][v];
            S::Store(row + v * kLanes, sum);
          }
        }
      }
    });
  }
};

template <typename A, typename Sampler>
using ProductsOf = Products<A, Sampler::kCorners, Sampler::kSiblings, Sampler::kColumns>;

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
