// Vectors for whichever instruction set this translation unit is compiled for.
//
// The build compiles the kernels once for each set, and names it in JAXDEFORM_ISA. Everything that
// depends on the set lives in that namespace, so that the linker cannot mix the copies.
#pragma once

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

// The number policy of kernels/geometry.h, with loads and stores that convert.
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

  // Converts the bits of the 16-bit type T.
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

 private:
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

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
