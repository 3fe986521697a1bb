// Vectors for whichever instruction set this translation unit is compiled for.
//
// The build compiles the kernels once for each set, and names it in JAXDEFORM_ISA. Everything that
// depends on the set lives in that namespace, so that the linker cannot mix the copies.
#pragma once

#include <utility>

#include "kernels/array.h"
#include "kernels/cpu/memory.h"
#include "kernels/geometry.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if !defined(JAXDEFORM_VECTOR_BYTES)
#if defined(__AVX512F__)
#define JAXDEFORM_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define JAXDEFORM_VECTOR_BYTES 32
#else
#define JAXDEFORM_VECTOR_BYTES 16
#endif
#endif

namespace jaxdeform::cpu::JAXDEFORM_ISA {

constexpr int kVectorBytes = JAXDEFORM_VECTOR_BYTES;
#if defined(__aarch64__) || JAXDEFORM_VECTOR_BYTES == 64
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

template <typename T, int kCount>
struct VectorType {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));
  // Unlike a memcpy, a store through this type is known to change nothing but T's.
  typedef T Unaligned __attribute__((vector_size(sizeof(T) * kCount), aligned(sizeof(T))));
};

// The number policy of kernels/geometry.h, and the kernels' vector operations.
template <typename A, int kBytes = kVectorBytes>
struct Simd {
  static constexpr int kLanes = kBytes / sizeof(A);

  template <typename T>
  using Of = typename VectorType<T, kLanes>::Type;
  using Scalar = A;
  using Real = Of<A>;
  // As wide as Real, so that a comparison of either selects in both.
  using Index = Of<std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>>;

  static JD_INLINE Index ToIndex(Real x) {
    return __builtin_convertvector(__builtin_convertvector(x, Of<int32_t>), Index);
  }
  static JD_INLINE Real ToReal(Index i) {
    return __builtin_convertvector(__builtin_convertvector(i, Of<int32_t>), Real);
  }
  static JD_INLINE Real Floor(Real x) {
#if defined(__AVX2__)
    if constexpr (std::is_same_v<A, float> && kLanes == 8) return _mm256_floor_ps(x);
#endif
#if defined(__AVX512F__)
    if constexpr (std::is_same_v<A, float> && kLanes == 16) {
      return _mm512_maskz_roundscale_ps(0xffff, x, _MM_FROUND_TO_NEG_INF);
    }
#endif
    const Real truncated = ToReal(ToIndex(x));
    return truncated > x ? truncated - A{1} : truncated;
  }
  static JD_INLINE Real Broadcast(A x) { return x - Real{}; }

  template <typename Mask>
  static JD_INLINE bool Any(Mask mask) {
#if defined(__AVX512F__)
    if constexpr (kBytes == 64) return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#endif
#if defined(__AVX2__)
    if constexpr (kBytes == 32) return _mm256_movemask_epi8(__m256i(mask));
#endif
    uint64_t any = 0;
    const auto words = BitCast<typename VectorType<uint64_t, kBytes / 8>::Type>(mask);
    JD_UNROLL for (int i = 0; i < kBytes / 8; ++i) any |= words[i];
    return any != 0;
  }
  // A division for each lane, which is too long to repeat wherever it might be needed.
  [[gnu::noinline, gnu::cold]] static Index Remainder(Index x, Index divisor) {
    return x % divisor;
  }

  static JD_INLINE Real LaneNumbers() {
    Real numbers = {};
    JD_UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
    return numbers;
  }

  // All bits in the first `count` lanes.
  static JD_INLINE Index FirstLanes(int64_t count) {
    Index mask = {};
    JD_UNROLL for (int i = 0; i < kLanes; ++i) mask[i] = i < count ? ~mask[i] : mask[i];
    return mask;
  }

  // The whole products of each lane's low 32 bits with `factor`.
  static JD_INLINE Index MultiplyLow(Index x, uint32_t factor) {
#if defined(__AVX2__)  // GCC would multiply the high halves too.
    if constexpr (sizeof(Index) == 32) {
      return Index(_mm256_mul_epu32(__m256i(x), _mm256_set1_epi32(factor)));
    }
#endif
    return (x & 0xffffffffu) * factor;
  }

  template <typename T>
  static JD_INLINE Of<T> LoadRaw(const T* from) {
    return *reinterpret_cast<const typename VectorType<T, kLanes>::Unaligned*>(from);
  }

  // Loads floats of any type as a Real, and int32 as an Index.
  template <typename T>
  static JD_INLINE auto Load(const T* from) {
    if constexpr (std::is_same_v<T, int32_t>) {
#if defined(__AVX2__)  // GCC would widen each half of the vector separately.
      if constexpr (kLanes == 4 && sizeof(A) == 8)
        return Index(_mm256_cvtepi32_epi64(__m128i(LoadRaw(from))));
#endif
      return __builtin_convertvector(LoadRaw(from), Index);
    } else if constexpr (std::is_class_v<T>) {
      return __builtin_convertvector(Widen<T>(LoadRaw(&from->bits)), Real);
    } else {
      return __builtin_convertvector(LoadRaw(from), Real);
    }
  }

  template <typename T, typename Vector>
  static JD_INLINE void Store(T* to, Vector value) {
    if constexpr (std::is_class_v<T>) {
      Narrow(to, __builtin_convertvector(value, Of<float>));
    } else {
      *reinterpret_cast<typename VectorType<T, kLanes>::Unaligned*>(to) =
          __builtin_convertvector(value, Of<T>);
    }
  }

  // Reads from[lane][kCount] as a vector for each of the kCount members.
  template <int kCount, typename T>
  static JD_INLINE auto LoadInterleaved(const T* from) {
    Point<decltype(Load(from)), kCount> v;
    JD_UNROLL for (int i = 0; i < kCount; ++i) v[i] = Load(from + i * kLanes);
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
      Store(to, v[0]);
    } else if constexpr (kCount == 2) {
      Store(to, Zip<0>(v[0], v[1]));
      Store(to + kLanes, Zip<1>(v[0], v[1]));
    } else if constexpr (kCount == 3) {
      Store(to, OfThree<Interleave<3, 0>>(v));
      Store(to + kLanes, OfThree<Interleave<3, 1>>(v));
      Store(to + 2 * kLanes, OfThree<Interleave<3, 2>>(v));
    } else {
      StoreInterleaved<2>(to, {{Zip<0>(v[0], v[2]), Zip<0>(v[1], v[3])}});
      StoreInterleaved<2>(to + 2 * kLanes, {{Zip<1>(v[0], v[2]), Zip<1>(v[1], v[3])}});
    }
  }

  // table[index] for each lane. It reads the `size` elements of the table as whole vectors.
  static JD_INLINE Real LookUp(const A* table, [[maybe_unused]] int64_t size, Index index) {
#if defined(__AVX2__) && !defined(__clang__)  // Only GCC shuffles by indices that are variables.
    Real found = __builtin_shuffle(Load(table), index);
    for (uint32_t first = kLanes; first < size; first += kLanes) {
      found = index >= first ? __builtin_shuffle(Load(table + first), index) : found;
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
        return Widen<T>(BitCast<Of<uint16_t>>(bits));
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

  template <typename T>
  static JD_INLINE Of<float> Widen(Of<uint16_t> bits) {
    if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__AVX2__)  // GCC would widen each half of the vector separately.
      if constexpr (kLanes == 8) {
        return BitCast<Of<float>>(
            _mm256_slli_epi32(_mm256_cvtepu16_epi32(BitCast<__m128i>(bits)), 16));
      } else if constexpr (kLanes == 4) {
        return BitCast<Of<float>>(
            _mm_unpacklo_epi16(__m128i{}, _mm_cvtsi64_si128(BitCast<int64_t>(bits))));
      }
#endif
#if defined(__AVX512F__)
      if constexpr (kLanes == 16) {
        return BitCast<Of<float>>(Of<uint32_t>(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(bits)))
                                  << 16);
      }
#endif
      return BitCast<Of<float>>(__builtin_convertvector(bits, Of<uint32_t>) << 16);
    }
#if defined(__AVX2__)
    if constexpr (kLanes == 4) return _mm_cvtph_ps(_mm_cvtsi64_si128(BitCast<int64_t>(bits)));
    if constexpr (kLanes == 8) return _mm256_cvtph_ps(BitCast<__m128i>(bits));
#endif
#if defined(__AVX512F__)
    if constexpr (kLanes == 16) return _mm512_maskz_cvtph_ps(0xffff, BitCast<__m256i>(bits));
#endif
    Of<float> result = {};
    for (int i = 0; i < kLanes; ++i) result[i] = ToFloat(Float16{bits[i]});
    return result;
  }

  template <typename T>
  static JD_INLINE void Narrow(T* to, Of<float> value) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return Store(&to->bits, RoundToBFloat16(BitCast<Of<uint32_t>>(value)));
    }
#if defined(__AVX2__)
    if constexpr (kLanes == 4) {
      return Store(&to->bits, BitCast<Of<uint16_t>>(_mm_cvtsi128_si64(_mm_cvtps_ph(value, 0))));
    }
    if constexpr (kLanes == 8) {
      return Store(&to->bits, BitCast<Of<uint16_t>>(_mm256_cvtps_ph(value, 0)));
    }
#endif
#if defined(__AVX512F__)
    if constexpr (kLanes == 16) {
      return Store(&to->bits, BitCast<Of<uint16_t>>(_mm512_maskz_cvtps_ph(0xffff, value, 0)));
    }
#endif
    for (int i = 0; i < kLanes; ++i) to[i] = Convert<T>(float{value[i]});
  }
};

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

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
