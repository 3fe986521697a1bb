// A row-major array whose element type is known at run time.
//
// Coordinates and weights may have any float type whatever the data's is. Branching on the type
// where they are read costs next to nothing, and saves sixteen copies of every kernel.
#pragma once

#include "kernels/numbers.h"

namespace jaxdeform {

enum class DType { kFloat32, kBFloat16, kFloat16, kFloat64, kInt32, kUint16, kUint8, kBool };

constexpr bool IsFloat(DType dtype) { return dtype <= DType::kFloat64; }

// The type in which sums over data of `dtype` are computed.
constexpr DType WideOf(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

constexpr int64_t ByteWidth(DType dtype) {
  if (dtype == DType::kBool || dtype == DType::kUint8) return 1;
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16 || dtype == DType::kUint16) return 2;
  return dtype == DType::kFloat64 ? 8 : 4;
}

struct Array {
  void* data = nullptr;  // Null for an operand or result that the call leaves out.
  DType dtype = DType::kFloat32;
  int64_t size = 0;

  int64_t bytes() const { return size * ByteWidth(dtype); }

  JD_INLINE explicit operator bool() const { return data != nullptr; }

  template <typename T>
  JD_INLINE T* As() const {
    return static_cast<T*>(data);
  }

  // Loads kCount elements of a float array, starting at index `i`. The caller promises that element
  // `i` is aligned to kAlignment elements, which lets a GPU use vector loads.
  template <int kAlignment = 1, typename Real, int kCount>
  JD_INLINE void Load(int64_t i, Real (&values)[kCount]) const {
    if (dtype == DType::kFloat32) return ConvertAll<kCount>(At<float, kAlignment>(i), values);
    if (dtype == DType::kBFloat16) return ConvertAll<kCount>(At<BFloat16, kAlignment>(i), values);
    if (dtype == DType::kFloat16) return ConvertAll<kCount>(At<Float16, kAlignment>(i), values);
    ConvertAll<kCount>(At<double, kAlignment>(i), values);
  }

  template <int kAlignment = 1, typename Real, int kCount>
  JD_INLINE void Store(int64_t i, const Real (&values)[kCount]) const {
    if (dtype == DType::kFloat32) return ConvertAll<kCount>(values, At<float, kAlignment>(i));
    if (dtype == DType::kBFloat16) return ConvertAll<kCount>(values, At<BFloat16, kAlignment>(i));
    if (dtype == DType::kFloat16) return ConvertAll<kCount>(values, At<Float16, kAlignment>(i));
    ConvertAll<kCount>(values, At<double, kAlignment>(i));
  }

  template <typename Real>
  JD_INLINE Real Load(int64_t i) const {
    Real value[1];
    Load(i, value);
    return value[0];
  }

  template <typename Real>
  JD_INLINE void Store(int64_t i, Real value) const {
    const Real values[] = {value};
    Store(i, values);
  }

 private:
  template <typename T, int kAlignment>
  JD_INLINE T* At(int64_t i) const {
    return static_cast<T*>(__builtin_assume_aligned(As<T>() + i, kAlignment * sizeof(T)));
  }

  template <int kCount, typename From, typename To>
  static JD_INLINE void ConvertAll(const From* from, To* to) {
    JD_UNROLL for (int i = 0; i < kCount; ++i) to[i] = Convert<To>(from[i]);
  }
};

// Calls `f` with a typed pointer to a float array.
template <typename F>
inline void VisitFloats(Array array, F&& f) {
  if (array.dtype == DType::kFloat32) return f(array.As<float>());
  if (array.dtype == DType::kBFloat16) return f(array.As<BFloat16>());
  if (array.dtype == DType::kFloat16) return f(array.As<Float16>());
  return f(array.As<double>());
}

// Calls `f` with a zero of the type that sums over `array` are computed in.
template <typename F>
inline void VisitWide(Array array, F&& f) {
  return array.dtype == DType::kFloat64 ? f(0.0) : f(0.0f);
}

template <typename Real>
constexpr DType kDTypeOf = std::is_same_v<Real, double> ? DType::kFloat64 : DType::kFloat32;

}  // namespace jaxdeform
