// The inner loops: gather, dot and scatter over a tile of entries.
//
// They see nothing but whole vectors of the wide type; staging.h sees to that. Each takes a block
// of channels that fits in registers through all of the tile's entries.
#pragma once

#include "kernels/cpu/entries.h"
#include "kernels/cpu/lookahead.h"
#include "kernels/sampling.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

// The vectors of a tile's queries: where each query's start, and how far apart they are.
template <typename A>
struct Vectors {
  A* const* of_query;
  int64_t stride;
};

// One head of a tile: what all of the loops read.
template <typename A>
struct Operands {
  Entries<A> entries;
  int64_t head;  // Among the entries' heads.
  Vectors<A> vectors;
  const Lookahead& lookahead;
  int64_t end_channel, first_channel = 0;  // Threads can share a row between them.
};

// The loops, for all samplers with the same corners, siblings and columns.
template <typename A, int kCorners, int kSiblings, bool kColumns>
class Products {
  using S = Simd<A>;
  using Real = typename S::Real;
  static constexpr int kLanes = S::kLanes, kTerms = kCorners * kSiblings;
  static constexpr int kWidest = kRegisters / 2 / kSiblings;

 public:
  static void Gather(const Operands<A>& own, const Address* rows) {
    ForEachBlock<kWidest>(
        own, [&](int64_t channel, auto width) { GatherBlock<width>({own, channel}, rows); });
  }

  // Adds the dots with `rows` to dots[entry][term], which has room for three more samples than the
  // tile has, and scatters to `targets`. Either may be null.
  static void DotAndScatter(const Operands<A>& own, const Address* rows, A* dots,
                            const Address* targets) {
    // One is bound by its shuffles and the other by its stores, so together they overlap.
    if constexpr (kCorners == 4 && !kColumns) {
      if (rows && targets) {
        return ForEachBlock<kWidest>(own, [&](int64_t channel, auto width) {
          BackwardBlock<width, true, true>({own, channel}, rows, dots, targets);
        });
      }
    }
    if (rows) {
      ForEachBlock<8>(own, [&](int64_t channel, auto width) {
        BackwardBlock<width, true, false>({own, channel}, rows, dots, nullptr);
      });
    }
    if (targets) {
      ForEachBlock<kWidest>(own, [&](int64_t channel, auto width) {
        BackwardBlock<width, false, true>({own, channel}, nullptr, nullptr, targets);
      });
    }
  }

 private:
  // Calls f(first channel, vectors) over blocks of at most kLimit vectors that cover the channels.
  template <int kLimit, typename F>
  static JD_INLINE void ForEachBlock(const Operands<A>& own, F f) {
    int64_t channel = own.first_channel;
    const auto take = [&](auto vectors) {
      if constexpr (vectors <= kLimit) {
        for (; CeilDiv(own.end_channel - channel, kLanes) >= vectors; channel += vectors * kLanes) {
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

  // The operands in one block of channels. Samples go by their place `i` in the planes.
  struct Block {
    Operands<A> own;
    int64_t channel;

    // Only indices come with several heads, and a constant step frees a register.
    JD_INLINE int64_t step() const { return kCorners == 1 ? own.entries.heads : 1; }

    // Calls f(first sample, end, vector) for each run of samples that share their vectors.
    template <typename F>
    JD_INLINE void ForEachRun(F f) const {
      const int64_t length = own.entries.samples * step();
      for (int64_t query = 0, i = own.head; query < own.entries.queries; ++query, i += length) {
        A* vector = own.vectors.of_query[query] + channel;
        if (channel == own.first_channel) own.lookahead.Fetch(query);
        if constexpr (kColumns) {
          for (int64_t n = 0; n < length; ++n) f(i + n, i + n + 1, vector + n * own.vectors.stride);
        } else {
          f(i, i + length, vector);
        }
      }
    }

    JD_INLINE A* Row(const Address* rows, int corner, int64_t i) const {
      return reinterpret_cast<A*>(rows[corner * own.entries.plane + i]) + channel;
    }

    JD_INLINE Real Coefficient(int term, int64_t i) const {
      return S::Broadcast(own.entries.coefficient[term * own.entries.plane + i]);
    }

    // The rows of all heads together overflow the nearer caches, so each head fetches the next's.
    // Unlike Prefetch's loop, this one has a fixed length, and unrolls.
    JD_INLINE void FetchNextHead(const Address* rows, int64_t i, int width) const {
      if constexpr (kSiblings > 1) {
        JD_UNROLL for (int offset = 0; offset < width * kVectorBytes; offset += kCacheLine) {
          __builtin_prefetch(Row(rows, 0, i + 1) + offset / sizeof(A));
        }
      }
    }
  };

  template <int kWidth>
  [[gnu::noinline, gnu::flatten]] static void GatherBlock(const Block block, const Address* rows) {
    // Eight sums in flight hide a multiply-add's latency; narrow rows split theirs by corner.
    constexpr int kSums = kSiblings > 1 ? kSiblings : kColumns ? 1 : Min(kCorners, 8 / kWidth);
    block.ForEachRun([&](int64_t begin, int64_t end, A* vector) {
      Real sum[kSums][kWidth] = {};
      for (int64_t i = begin; i < end; i += block.step()) {
        block.FetchNextHead(rows, i, kWidth);
        JD_UNROLL for (int term = 0; term < kTerms; ++term) {
          const A* row = block.Row(rows, term % kCorners, i);
          const Real coefficient = block.Coefficient(term, i);
          JD_UNROLL for (int v = 0; v < kWidth; ++v) {
            sum[term % kSums][v] += coefficient * S::Load(row + v * kLanes);
          }
        }
      }
      JD_UNROLL for (int v = 0; v < kWidth; ++v) {
        JD_UNROLL for (int k = kSiblings; k < kSums; ++k) sum[0][v] += sum[k][v];
        JD_UNROLL for (int s = 0; s < kSiblings; ++s) {
          S::Store(vector + s * block.own.vectors.stride + v * kLanes, sum[s][v]);
        }
      }
    });
  }

  template <int kWidth, bool kDot, bool kScatter>
  [[gnu::noinline, gnu::flatten]] static void BackwardBlock(const Block block, const Address* rows,
                                                            A* dots, const Address* targets) {
    block.ForEachRun([&](int64_t begin, int64_t end, const A* from) {
      Real vector[kSiblings][kWidth];
      JD_UNROLL for (int k = 0; k < kSiblings * kWidth; ++k) {
        vector[k / kWidth][k % kWidth] =
            S::Load(from + k / kWidth * block.own.vectors.stride + k % kWidth * kLanes);
      }
      for (int64_t i = begin; i < end; i += (kDot ? 4 / kTerms : 1) * block.step()) {
        block.FetchNextHead(kDot ? rows : targets, i, kWidth);
        if constexpr (kDot) Dot(block, rows, i, end, vector, dots);
        if constexpr (kScatter) Scatter(block, targets, i, vector);
      }
    });
  }

  // Lanes are added up four dots at a time: a sample's terms, or four samples of one term.
  template <int kWidth>
  static JD_INLINE void Dot(const Block& block, const Address* rows, int64_t i, int64_t end,
                            const Real (&vector)[kSiblings][kWidth], A* dots) {
    Real sum[4] = {};
    JD_UNROLL for (int k = 0; k < 4; ++k) {
      const int64_t sample = i + k / kTerms * block.step();
      if (kTerms == 1 && sample >= end) break;
      const A* row = block.Row(rows, k % kCorners, sample);
      sum[k] = vector[k % kSiblings][0] * S::Load(row);
      JD_UNROLL for (int v = 1; v < kWidth; ++v) {
        sum[k] += vector[k % kSiblings][v] * S::Load(row + v * kLanes);
      }
    }
    if (kTerms == 4 || block.step() == 1) return S::AddLaneSums(sum, dots + i * kTerms);
    A totals[4] = {};
    S::AddLaneSums(sum, totals);
    JD_UNROLL for (int k = 0; k < 4; ++k) dots[i + k * block.step()] += totals[k];
  }

  template <int kWidth>
  static JD_INLINE void Scatter(const Block& block, const Address* targets, int64_t i,
                                const Real (&vector)[kSiblings][kWidth]) {
    JD_UNROLL for (int corner = 0; corner < kCorners; ++corner) {
      A* row = block.Row(targets, corner, i);
      Real coefficient[kSiblings];
      JD_UNROLL for (int s = 0; s < kSiblings; ++s) {
        coefficient[s] = block.Coefficient(corner + s, i);
      }
      JD_UNROLL for (int v = 0; v < kWidth; ++v) {
        Real sum = S::Load(row + v * kLanes);
        JD_UNROLL for (int s = 0; s < kSiblings; ++s) sum += coefficient[s] * vector[s][v];
        S::Store(row + v * kLanes, sum);
      }
    }
  }
};

template <typename A, typename Sampler>
using ProductsOf = Products<A, Sampler::kCorners, Sampler::kSiblings, Sampler::kColumns>;

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
