// Operations that move numbers between the lanes of SIMD vectors.
#pragma once

#include <utility>

#include "kernels/cpu/simd.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

template <typename A, int kBytes = kVectorBytes>
class Shuffles {
  using S = Simd<A, kBytes>;
  using Real = typename S::Real;
  using Index = typename S::Index;
  static constexpr int kLanes = S::kLanes;

 public:
  // Reads from[lane][kCount] as a vector for each of the kCount members.
  template <int kCount, typename T>
  static JD_INLINE auto LoadInterleaved(const T* from) {
    Point<decltype(S::Load(from)), kCount> v;
    JD_UNROLL for (int i = 0; i < kCount; ++i) v[i] = S::Load(from + i * kLanes);
    if constexpr (kCount == 3) {
      return decltype(v){
          {OfThree<EveryThird<0>>(v), OfThree<EveryThird<1>>(v), OfThree<EveryThird<2>>(v)}};
    } else {
      return Deinterleave<kLanes>(v);
    }
  }

  // Reads from[offsets[lane] + member] as a vector for each of kCount members: 2, 4 or 8 floats.
  // Gather instructions would take one member at a time, and some processors emulate them.
  //
  // Shuffles are cheapest within a block of lanes. So each lane's members are loaded kPiece at a
  // time into the block that the lane belongs to, in one of kPiece vectors. Transposing each block
  // across those vectors then moves every member to its lane.
  template <int kCount, typename T>
  static JD_INLINE Point<Real, kCount> LoadTransposed(const T* from, const uint32_t* offsets) {
    constexpr int kPiece = Min(kCount, kLanes == 16 && sizeof(T) == 4 ? 8 : 4);
    constexpr int kBlock = Max(kPiece, kBlockLanes), kInBlock = kBlock / kPiece;
    Point<Real, kCount> members;
    JD_UNROLL for (int first = 0; first < kCount; first += kPiece) {
      Point<Real, kPiece> v;
      JD_UNROLL for (int i = 0; i < kPiece; ++i) {
        const T* pieces[kLanes / kPiece];
        JD_UNROLL for (int k = 0; k < kLanes / kPiece; ++k) {
          pieces[k] = from + first + offsets[k / kInBlock * kBlock + i * kInBlock + k % kInBlock];
        }
        v[i] = Join(pieces, std::make_integer_sequence<int, kLanes / kPiece>{});
      }
      v = Deinterleave<kBlock>(v);
      JD_UNROLL for (int i = 0; i < kPiece; ++i) members[first + i] = v[i];
    }
    return members;
  }

  template <int kCount>
  static JD_INLINE void StoreInterleaved(A* to, const Point<Real, kCount>& v) {
    if constexpr (kCount == 1) {
      S::Store(to, v[0]);
    } else if constexpr (kCount == 2) {
      S::Store(to, Zip<0>(v[0], v[1]));
      S::Store(to + kLanes, Zip<1>(v[0], v[1]));
    } else if constexpr (kCount == 3) {
      S::Store(to, OfThree<Interleave<3, 0>>(v));
      S::Store(to + kLanes, OfThree<Interleave<3, 1>>(v));
      S::Store(to + 2 * kLanes, OfThree<Interleave<3, 2>>(v));
    } else {
      StoreInterleaved<2>(to, {{Zip<0>(v[0], v[2]), Zip<0>(v[1], v[3])}});
      StoreInterleaved<2>(to + 2 * kLanes, {{Zip<1>(v[0], v[2]), Zip<1>(v[1], v[3])}});
    }
  }

  // table[index] for each lane. It reads the `size` elements of the table as whole vectors.
  static JD_INLINE Real LookUp(const A* table, [[maybe_unused]] int64_t size, Index index) {
#if defined(__AVX2__) && !defined(__clang__)  // Only GCC shuffles by indices that are variables.
    Real found = __builtin_shuffle(S::Load(table), index);
    for (uint32_t first = kLanes; first < size; first += kLanes) {
      found = index >= first ? __builtin_shuffle(S::Load(table + first), index) : found;
    }
#else
    Real found = {};
    JD_UNROLL for (int i = 0; i < kLanes; ++i) found[i] = table[index[i]];
#endif
    return found;
  }

  // Combines all lanes of v by a commutative operation, and returns the result in each of them.
  template <int kDistance = kLanes / 2, typename Combine>
  static JD_INLINE Real AcrossLanes(Real v, Combine combine) {
    v = combine(v, Shuffle<Butterfly<kDistance>>(v, v, Lanes{}));
    if constexpr (kDistance > 1) v = AcrossLanes<kDistance / 2>(v, combine);
    return v;
  }

  // sums[i] += the sum of the lanes of v[i].
  static JD_INLINE void AddLaneSums(const Real (&v)[4], A* sums) {
    if constexpr (kBlockLanes == 4) {
      AddBlocks(AddPairs(AddPairs(v[0], v[1]), AddPairs(v[2], v[3])), sums);
    } else {
      AddBlocks(AddPairs(v[0], v[1]), sums);
      AddBlocks(AddPairs(v[2], v[3]), sums + 2);
    }
  }

 private:
  using Lanes = std::make_integer_sequence<int, kLanes>;
  // Shuffles are cheap within 16-byte blocks, and dear across them.
  static constexpr int kBlockLanes = 16 / sizeof(A);

  template <int kBlock, int kFirst>
  struct Alternate {
    static constexpr int Source(int lane) {
      const int within = lane % kBlock * 2 + kFirst;
      return lane / kBlock * kBlock + within % kBlock + within / kBlock * kLanes;
    }
  };
  template <int kDistance>
  struct Butterfly {
    static constexpr int Source(int lane) { return lane ^ kDistance; }
  };
  template <int kFirst>
  struct EveryThird {
    static constexpr int Source(int lane) { return 3 * lane + kFirst; }
  };
  // Vector kPart of a[0], b[0], ..., a[1], b[1], ...
  template <int kCount, int kPart>
  struct Interleave {
    static constexpr int Source(int lane) {
      return (kPart * kLanes + lane) / kCount + (kPart * kLanes + lane) % kCount * kLanes;
    }
  };
  // A pattern over three vectors, as one over the first two and then one that adds the third.
  template <typename Pattern, bool kAddsThird>
  struct InTwoSteps {
    static constexpr int Source(int lane) {
      const int source = Pattern::Source(lane);
      if (kAddsThird) return source < 2 * kLanes ? lane : source - kLanes;
      return source < 2 * kLanes ? source : 0;
    }
  };

  template <typename Pattern, typename Vector, int... kLane>
  static JD_INLINE Vector Shuffle(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pattern::Source(kLane)...);
#else
    return __builtin_shuffle(a, b, Index{Pattern::Source(kLane)...});
#endif
  }

  // In each block: of `a`'s lanes followed by `b`'s, every second one from lane kFirst on.
  template <int kBlock, int kFirst, typename Vector>
  static JD_INLINE Vector Unzip(Vector a, Vector b) {
    return Shuffle<Alternate<kBlock, kFirst>>(a, b, Lanes{});
  }

  template <int kPart>
  static JD_INLINE Real Zip(Real a, Real b) {
    return Shuffle<Interleave<2, kPart>>(a, b, Lanes{});
  }

  // Each block of kBlock lanes in v[0], v[1]... holds [lane][kCount], and comes back transposed.
  template <int kBlock, int kCount, typename Vector>
  static JD_INLINE Point<Vector, kCount> Deinterleave(Point<Vector, kCount> v) {
    JD_UNROLL for (int sorted = 1; sorted < kCount; sorted *= 2) {
      const Point<Vector, kCount> before = v;
      JD_UNROLL for (int i = 0; i < kCount / 2; ++i) {
        v[i] = Unzip<kBlock, 0>(before[2 * i], before[2 * i + 1]);
        v[kCount / 2 + i] = Unzip<kBlock, 1>(before[2 * i], before[2 * i + 1]);
      }
    }
    return v;
  }

  template <typename Piece>
  static JD_INLINE Piece LoadPiece(const void* from) {
    Piece piece;
    __builtin_memcpy(&piece, from, sizeof(piece));
    return piece;
  }

  // A vector of floats, put together from equal pieces.
  template <typename T, int... kPiece>
  static JD_INLINE Real Join(const T* const* pieces, std::integer_sequence<int, kPiece...>) {
    constexpr int kCount = sizeof...(kPiece), kPieceBytes = kLanes / kCount * sizeof(T);
    if constexpr (kPieceBytes <= 8) {
      using Piece = std::conditional_t<kPieceBytes == 8, double, float>;
      const typename VectorType<Piece, kCount>::Type bits = {LoadPiece<Piece>(pieces[kPiece])...};
      if constexpr (std::is_class_v<T>) {
        return S::template Widen<T>(BitCast<typename S::template Of<uint16_t>>(bits));
      } else {
        return BitCast<Real>(bits);
      }
#if defined(__AVX512F__)  // GCC would join longer pieces in memory.
    } else if constexpr (kCount == 4) {
      const __m512 first = _mm512_castps128_ps512(_mm_loadu_ps(pieces[0]));
      const __m512 two = _mm512_insertf32x4(first, _mm_loadu_ps(pieces[1]), 1);
      const __m512 three = _mm512_insertf32x4(two, _mm_loadu_ps(pieces[2]), 2);
      return _mm512_insertf32x4(three, _mm_loadu_ps(pieces[3]), 3);
    } else if constexpr (kLanes == 16) {
      const __m512 first = _mm512_castps256_ps512(_mm256_loadu_ps(pieces[0]));
      return _mm512_insertf32x8(first, _mm256_loadu_ps(pieces[1]), 1);
#endif
#if defined(__AVX2__)
    } else if constexpr (kLanes == 8) {
      return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(pieces[0])),
                                  _mm_loadu_ps(pieces[1]), 1);
#endif
    } else {
      using Piece = typename VectorType<T, kLanes / kCount>::Type;
      const Piece all[] = {LoadPiece<Piece>(pieces[kPiece])...};
      return BitCast<Real>(all);
    }
  }

  template <typename Pattern, typename Vector>
  static JD_INLINE Vector OfThree(const Point<Vector, 3>& v) {
    const Vector two = Shuffle<InTwoSteps<Pattern, false>>(v[0], v[1], Lanes{});
    return Shuffle<InTwoSteps<Pattern, true>>(two, v[2], Lanes{});
  }

  static JD_INLINE Real AddPairs(Real a, Real b) {
    return Unzip<kBlockLanes, 0>(a, b) + Unzip<kBlockLanes, 1>(a, b);
  }

  static JD_INLINE void AddBlocks(Real v, A* sums) {
    using Block = VectorType<A, kBlockLanes>;
    struct Blocks {
      typename Block::Type block[kLanes / kBlockLanes];
    };
    const Blocks blocks = BitCast<Blocks>(v);
    typename Block::Type total = blocks.block[0];
    JD_UNROLL for (int i = 1; i < kLanes / kBlockLanes; ++i) total += blocks.block[i];
    // Last, so that the bits are the same whether a caller adds to its sums here or afterwards.
    *reinterpret_cast<typename Block::Unaligned*>(sums) += total;
  }
};

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
