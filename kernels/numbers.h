// The number types of the kernels, and conversions between them, for hosts and devices alike.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__CUDACC__)
#define JD_INLINE __host__ __device__ __forceinline__
#elif defined(__HIP__)
#define JD_INLINE __attribute__((host, device, always_inline)) inline
#else
#define JD_INLINE __attribute__((always_inline)) inline
#endif

#if defined(__CUDA_ARCH__) || defined(__clang__)
#define JD_UNROLL _Pragma("unroll")
#define JD_UNROLL_TWICE _Pragma("unroll 2")
#define JD_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__) || defined(JAXDEFORM_SIMULATOR)
#define JD_UNROLL
#define JD_UNROLL_TWICE
#define JD_NO_UNROLL
#else
#define JD_UNROLL _Pragma("GCC unroll 16")
#define JD_NO_UNROLL _Pragma("GCC unroll 1")
#endif

namespace jaxdeform {

// Storage only: the vendors' 16-bit types differ, and no arithmetic happens in 16 bits.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type in which coordinates and sums over data of type T are computed.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename To, typename From>
JD_INLINE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#if defined(__CUDACC__)
  memcpy(&to, &from, sizeof(To));
#else
  __builtin_memcpy(&to, &from, sizeof(To));
#endif
  return to;
}

JD_INLINE constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
JD_INLINE constexpr int64_t Max(int64_t a, int64_t b) { return a > b ? a : b; }
JD_INLINE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
JD_INLINE constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// The 64-bit product of two 32-bit numbers, in one instruction. Without the asm, nvcc widens a
// factor outside a loop, and then needs a full 64-bit multiplication.
JD_INLINE uint64_t WideProduct(uint32_t a, uint32_t b) {
#if defined(__CUDA_ARCH__)
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
#else
  return uint64_t{a} * b;
#endif
}

JD_INLINE float ToFloat(BFloat16 x) { return BitCast<float>(uint32_t{x.bits} << 16); }

// Rounds float32 bits, or a vector of them, to the nearest even bfloat16. NaN stays NaN.
template <typename Bits>
JD_INLINE Bits RoundToBFloat16(Bits bits) {
  const Bits rounded = bits + 0x7fffu + ((bits >> 16) & 1u);
  return ((bits & 0x7fffffffu) > 0x7f800000u ? bits | 0x400000u : rounded) >> 16;
}

JD_INLINE BFloat16 ToBFloat16(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  BFloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
#else
  return {static_cast<uint16_t>(RoundToBFloat16(BitCast<uint32_t>(x)))};
#endif
}

JD_INLINE float ToFloat(Float16 x) {
#if defined(__CUDA_ARCH__)
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
#elif defined(__HIP_DEVICE_COMPILE__) || defined(__aarch64__)
  return BitCast<__fp16>(x.bits);
#else
  // No step makes a subnormal float32, which XLA's threads would flush to zero.
  const uint32_t shifted = (x.bits & 0x7fffu) << 13;
  uint32_t magnitude = shifted + (112u << 23);
  if (shifted >= (31u << 23)) magnitude = shifted | 0x7f800000u;
  if (shifted < (1u << 23)) {
    magnitude = BitCast<uint32_t>(BitCast<float>(shifted + (113u << 23)) - 0x1p-14f);
  }
  return BitCast<float>(magnitude | (x.bits & 0x8000u) << 16);
#endif
}

JD_INLINE Float16 ToFloat16(float x) {
#if defined(__CUDA_ARCH__)
  Float16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
#elif defined(__HIP_DEVICE_COMPILE__) || defined(__aarch64__)
  const __fp16 result = x;
  return BitCast<Float16>(result);
#else
  const uint32_t bits = BitCast<uint32_t>(x), magnitude = bits & 0x7fffffffu;
  uint32_t half = (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  if (magnitude >= (143u << 23)) half = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
  if (magnitude < (113u << 23)) {  // Adding 0.5 rounds to float16's subnormal spacing.
    half = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - BitCast<uint32_t>(0.5f);
  }
  return {static_cast<uint16_t>(half | ((bits >> 16) & 0x8000u))};
#endif
}

template <typename To, typename From>
JD_INLINE To Convert(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (std::is_class_v<From>) {
    return Convert<To>(ToFloat(x));
  } else if constexpr (std::is_same_v<To, Float16>) {
    return ToFloat16(static_cast<float>(x));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return ToBFloat16(static_cast<float>(x));
  } else {
    return static_cast<To>(x);
  }
}

}  // namespace jaxdeform
