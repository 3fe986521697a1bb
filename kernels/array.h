// A row-major array whose element type is known at run time.
//
// Coordinates and weights may have any float type whatever the data's is. Branching on the type
// where they are read costs next to nothing, and saves sixteen copies of every kernel.
#pragma once

#include "kernels/numbers.h"

namespace jaxdeform {

enum class DType { kFloat32, kBFloat16, kFloat16, kFloat64, kInt32, kBool };

constexpr int64_t ByteWidth(DType dtype) {
  if (dtype == DType::kBool) return 1;
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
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

  // Element `i` of a float array.
  template <typename Real>
  JD_INLINE Real Load(int64_t i) const {
    if (dtype == DType::kFloat32) return Convert<Real>(As<float>()[i]);
    if (dtype == DType::kBFloat16) return Convert<Real>(As<BFloat16>()[i]);
    if (dtype == DType::kFloat16) return Convert<Real>(As<Float16>()[i]);
    return Convert<Real>(As<double>()[i]);
  }

  template <typename Real>
  JD_INLINE void Store(int64_t i, Real value) const {
    if (dtype == DType::kFloat32) {
      As<float>()[i] = Convert<float>(value);
    } else if (dtype == DType::kBFloat16) {
      As<BFloat16>()[i] = Convert<BFloat16>(value);
    } else if (dtype == DType::kFloat16) {
      As<Float16>()[i] = Convert<Float16>(value);
    } else {
      As<double>()[i] = Convert<double>(value);
    }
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
