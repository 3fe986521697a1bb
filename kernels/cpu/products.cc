// The inner loops are register-blocked: each takes as many channels as fit in registers, and runs
// through all of a tile's entries before it moves to the next block of channels.
#include "kernels/cpu/products.h"

#include "kernels/cpu/copy.h"
#include "kernels/cpu/shuffles.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {
namespace {

template <int kValue>
constexpr std::integral_constant<int, kValue> kConstant;

// Stands in for Simd where a row is shorter than the shortest vector.
template <typename A>
struct OneLane {
  static constexpr int kLanes = 1;
  using Real = A;
  using Index = bool;

  static JD_INLINE A Broadcast(A x) { return x; }
  static JD_INLINE Index FirstLanes(int64_t) { return true; }
  template <typename T>
  static JD_INLINE A Load(const T* from) {
    // This keeps the compiler from vectorising some copies of a loop, without fusing their products
    // and sums. The bits of a result would then depend on how the pass was split between threads.
    asm("");
    return ConvertOne<A>(*from);
  }
  template <typename T>
  static JD_INLINE void Store(T* to, A value) {
    *to = ConvertOne<T>(value);
  }
};

// sums[i] += the sum of the lanes of v[i].
template <typename Real, typename A>
JD_INLINE void AddLaneSums(const Real (&v)[4], A* sums) {
  if constexpr (std::is_same_v<Real, A>) {
    JD_UNROLL for (int i = 0; i < 4; ++i) sums[i] += v[i];
  } else {
    Shuffles<A, sizeof(Real)>::AddLaneSums(v, sums);
  }
}

// The loops for samplers whose corners are processed kStep at a time. kHasSteps is false if a
// single step covers all corners, which frees registers that the hottest loops need. The
// data's rows and the vectors are of type T.
template <typename A, int kStep, bool kHasSteps, VectorPer kVectorPer, typename T = A>
class Loops {
  static constexpr int kSiblings = SiblingsOf(kVectorPer), kTerms = kStep * kSiblings;
  static constexpr bool kColumns = kVectorPer == VectorPer::kSample;
  // The widest block, in vectors, whose accumulators for all siblings take half of the registers.
  static constexpr int kWidest = kRegisters / 2 / kSiblings;

 public:
  static void Gather(const Operands<A>& tile, const Address* rows) {
    ForEachBlock<kWidest>(tile, [&](int64_t channel, auto simd, auto width) {
      GatherBlock<decltype(simd), width>({tile, channel}, rows);
    });
  }

  static void DotAndScatter(const Operands<A>& tile, const Address* rows, A* dots,
                            const Address* targets) {
    // The dot is bound by its shuffles and the scatter by its stores, so fusing them lets the two
    // overlap.
    if constexpr (kStep == 4) {
      if (rows && targets) {
        return ForEachBlock<kWidest>(tile, [&](int64_t channel, auto simd, auto width) {
          BackwardBlock<decltype(simd), width, true, true>({tile, channel}, rows, dots, targets);
        });
      }
    }
    if (rows) {
      ForEachBlock<8>(tile, [&](int64_t channel, auto simd, auto width) {
        BackwardBlock<decltype(simd), width, true, false>({tile, channel}, rows, dots, nullptr);
      });
    }
    if (targets) {
      ForEachBlock<kWidest>(tile, [&](int64_t channel, auto simd, auto width) {
        BackwardBlock<decltype(simd), width, false, true>({tile, channel}, nullptr, nullptr,
                                                          targets);
      });
    }
  }

 private:
  // Covers the channels with blocks of at most kLimit vectors, and calls f(first channel, Simd
  // type, vector count) for each. float64 is mostly used to check gradients, so it gets only two
  // block sizes.
  template <int kLimit, typename F>
  static JD_INLINE void ForEachBlock(const Operands<A>& tile, F f) {
    const int64_t bytes = tile.end_channel * sizeof(A);
    if (tile.end_channel == 1) return f(0, OneLane<A>{}, kConstant<1>);
    if constexpr (sizeof(A) == 4) {
      if (tile.end_channel == 2) return f(0, OneLane<A>{}, kConstant<2>);
    }
    if (bytes <= 16) return f(0, Simd<A, 16>{}, kConstant<1>);
    if constexpr (kVectorBytes > 32) {
      if (bytes <= 32) return f(0, Simd<A, 32>{}, kConstant<1>);
    }
    constexpr int kLanes = Simd<A>::kLanes;
    int64_t channel = tile.first_channel;
    const auto take = [&](auto vectors) {
      if constexpr (vectors <= kLimit && (sizeof(A) == 4 || vectors == 4 || vectors == 1)) {
        for (; CeilDiv(tile.end_channel - channel, kLanes) >= vectors;
             channel += vectors * kLanes) {
          f(channel, Simd<A>{}, vectors);
        }
      }
    };
    take(kConstant<8>);
    take(kConstant<4>);
    take(kConstant<3>);
    take(kConstant<2>);
    take(kConstant<1>);
  }

  // The operands, restricted to one block of channels. An entry is identified by `i`, the index
  // into the planes of the first corner of its step.
  struct Block {
    Operands<A> tile;
    int64_t channel;

    // The distance between a head's samples. Only QuadTree interleaves several heads. Its samples
    // have one corner, which a tangent pass makes two. A constant stride frees a register.
    JD_INLINE int64_t stride() const { return kStep <= 2 && !kColumns ? tile.entries.heads : 1; }

    // Calls f(begin, end, vector) for each run of samples that use the same vector: all of a
    // query's samples, or a single sample for im2col columns.
    template <typename F>
    JD_INLINE void ForEachRun(F f) const {
      const int64_t length = tile.entries.samples * stride();
      for (int64_t query = 0, i = tile.head; query < tile.entries.queries; ++query, i += length) {
        T* vector = reinterpret_cast<T*>(tile.vectors.of_query[query]) + channel;
        if (channel == tile.first_channel) tile.lookahead.Fetch(query);
        if constexpr (kColumns) {
          for (int64_t n = 0; n < length; ++n)
            f(i + n, i + n + 1, vector + n * tile.vectors.stride);
        } else {
          f(i, i + length, vector);
        }
      }
    }

    // Calls f(offset) for each step, with the offset of its first corner's plane.
    template <typename F>
    JD_INLINE void ForEachStep(F f) const {
      int corner = 0;
      do f(corner * tile.entries.plane);
      while (kHasSteps && (corner += kStep) < tile.entries.corners);
    }

    template <typename Element = const T>
    JD_INLINE Element* Row(const Address* rows, int corner, int64_t i) const {
      return reinterpret_cast<Element*>(rows[corner * tile.entries.plane + i]) + channel;
    }

    JD_INLINE A Coefficient(int term, int64_t i) const {
      return tile.entries.coefficient[term * tile.entries.plane + i];
    }

    // The rows of all heads together do not fit in the inner caches, so each head prefetches the
    // next head's rows. Unlike the loop in Prefetch, this one has a constant length and unrolls.
    JD_INLINE void FetchNextHead(const Address* rows, int64_t i, int bytes) const {
      if constexpr (kSiblings > 1) {
        if (bytes < 16) return;  // A task's packed rows are then small enough to stay in cache.
        JD_UNROLL for (int offset = 0; offset < bytes; offset += kCacheLine) {
          __builtin_prefetch(Row(rows, 0, i + 1) + offset / sizeof(A));
        }
      }
    }
  };

  // vector[c] = sum over samples and corners of coefficient * row[c]
  template <typename S, int kWidth>
  [[gnu::noinline, gnu::flatten]] static void GatherBlock(const Block block, const Address* rows) {
    // Eight independent accumulators hide the latency of an FMA. A block of fewer vectors gets more
    // of them by keeping separate sums per corner, and per sample if samples have few corners.
    constexpr int kSums = kSiblings > 1 ? kSiblings : kColumns ? 1 : Min(4, 8 / kWidth);
    constexpr int kSamples = Max(kSums / kTerms, 1);
    block.ForEachRun([&](int64_t begin, int64_t end, T* vector) {
      typename S::Real sum[kSums][kWidth] = {};
      block.ForEachStep([&](int64_t step) {
        for (int64_t first = step + begin; first < step + end; first += kSamples * block.stride()) {
          block.FetchNextHead(rows, first, kWidth * sizeof(typename S::Real));
          JD_UNROLL for (int k = 0; k < kSamples * kTerms; ++k) {
            const int64_t i = first + k / kTerms * block.stride();
            if (kSamples > 1 && i >= step + end) break;
            const T* row = block.Row(rows, k % kStep, i);
            const auto coefficient =
                S::Broadcast(block.Coefficient(k % kTerms, i + step * (kSiblings - 1)));
            JD_UNROLL for (int v = 0; v < kWidth; ++v) {
              sum[k % kSums][v] += coefficient * S::Load(row + v * S::kLanes);
            }
          }
        }
      });
      JD_UNROLL for (int v = 0; v < kWidth; ++v) {
        JD_UNROLL for (int k = kSiblings; k < kSums; ++k) sum[0][v] += sum[k][v];
        JD_UNROLL for (int s = 0; s < kSiblings; ++s) {
          S::Store(vector + s * block.tile.vectors.stride + v * S::kLanes, sum[s][v]);
        }
      }
    });
  }

  template <typename S, int kWidth, bool kDot, bool kScatter>
  [[gnu::noinline, gnu::flatten]] static void BackwardBlock(const Block block, const Address* rows,
                                                            A* dots, const Address* targets) {
    const auto in_row = S::FirstLanes(block.tile.end_channel);
    block.ForEachRun([&](int64_t begin, int64_t end, const T* from) {
      typename S::Real vector[kSiblings][kWidth];
      JD_UNROLL for (int k = 0; k < kSiblings * kWidth; ++k) {
        vector[k / kWidth][k % kWidth] =
            S::Load(from + k / kWidth * block.tile.vectors.stride + k % kWidth * S::kLanes);
      }
      block.ForEachStep([&](int64_t step) {
        for (int64_t i = begin; i < end; i += (kDot ? 4 / kTerms : 1) * block.stride()) {
          block.FetchNextHead(kDot ? rows : targets, step + i, sizeof(vector[0]));
          if constexpr (kDot) {
            Dot<S>(block, rows + step, i, end, vector, in_row, dots + step * kSiblings);
          }
          if constexpr (kScatter) Scatter<S>(block, targets, step + i, vector);
        }
      });
    });
  }

  // dots[entry] += sum over c of vector[c] * row[c]
  //
  // The horizontal sums are done for four dots at once: the terms of one, two or four samples.
  template <typename S, typename Real, int kWidth>
  static JD_INLINE void Dot(const Block& block, const Address* rows, int64_t i, int64_t end,
                            const Real (&vector)[kSiblings][kWidth], typename S::Index in_row,
                            A* dots) {
    Real sum[4] = {};
    JD_UNROLL for (int k = 0; k < 4; ++k) {
      const int64_t sample = i + k / kTerms * block.stride();
      if (kTerms < 4 && sample >= end) break;
      const T* row = block.Row(rows, k % kStep, sample);
      sum[k] = vector[k % kSiblings][0] * S::Load(row);
      JD_UNROLL for (int v = 1; v < kWidth; ++v) {
        sum[k] += vector[k % kSiblings][v] * S::Load(row + v * S::kLanes);
      }
      // A row of three floats is read in place, so mask off the lane that belongs to the next row.
      if constexpr (kWidth == 1 && S::kLanes == 4 && std::is_same_v<A, float>) {
        sum[k] = BitCast<Real>(BitCast<typename S::Index>(sum[k]) & in_row);
      }
    }
    // Two terms are the corners of a sample on a line, whose heads are never interleaved.
    if (kTerms > 1 || block.stride() == 1) return AddLaneSums(sum, dots + i * kTerms);
    A totals[4] = {};
    AddLaneSums(sum, totals);
    JD_UNROLL for (int k = 0; k < 4; ++k) dots[i + k * block.stride()] += totals[k];
  }

  // row[c] += sum over siblings of coefficient * vector[c]
  template <typename S, typename Real, int kWidth>
  static JD_INLINE void Scatter(const Block& block, const Address* targets, int64_t i,
                                const Real (&vector)[kSiblings][kWidth]) {
    JD_UNROLL for (int corner = 0; corner < kStep; ++corner) {
      A* row = block.template Row<A>(targets, corner, i);
      Real coefficient[kSiblings];
      JD_UNROLL for (int s = 0; s < kSiblings; ++s) {
        coefficient[s] = S::Broadcast(block.Coefficient(corner + s, i));
      }
      JD_UNROLL for (int v = 0; v < kWidth; ++v) {
        Real sum = S::Load(row + v * S::kLanes);
        JD_UNROLL for (int s = 0; s < kSiblings; ++s) sum += coefficient[s] * vector[s][v];
        S::Store(row + v * S::kLanes, sum);
      }
    }
  }
};

template <typename A, int kStep, bool kHasSteps, VectorPer kVectorPer, typename T = A>
Products<A> Of() {
  using Chosen = Loops<A, kStep, kHasSteps, kVectorPer, T>;
  return {Chosen::Gather, Chosen::DotAndScatter};
}

template <typename A, VectorPer kVectorPer>
Products<A> WithCorners(int corners, DType dtype) {
  constexpr bool kIsTuned = std::is_same_v<A, float>;
  if constexpr (kIsTuned) {
    if (dtype == DType::kBFloat16) return Of<A, 4, true, kVectorPer, BFloat16>();
  }
  if (corners == 1) return Of<A, 1, false, kVectorPer>();
  if (corners == 2) return Of<A, 2, false, kVectorPer>();
  return corners == 4 ? Of<A, 4, !kIsTuned, kVectorPer>() : Of<A, 4, true, kVectorPer>();
}

}  // namespace

template <typename A>
Products<A> Products<A>::For(int corners, VectorPer vector_per, DType dtype) {
  if (vector_per == VectorPer::kSibling) {
    if (corners == 1) return Of<A, 1, false, VectorPer::kSibling>();
    return {Loops<A, 1, true, VectorPer::kSibling>::Gather, nullptr};  // A tangent pass.
  }
  return vector_per == VectorPer::kQuery ? WithCorners<A, VectorPer::kQuery>(corners, dtype)
                                         : WithCorners<A, VectorPer::kSample>(corners, dtype);
}

template struct Products<float>;
template struct Products<double>;

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
