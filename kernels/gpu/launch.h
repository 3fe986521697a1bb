// Flat launches, and the choice between 16-byte and scalar accesses.
#pragma once

#include <stdexcept>
#include <string>

#include "kernels/gpu/kernels.h"
#include "kernels/gpu/pack.h"

namespace jaxdeform::gpu {

// Takes what a function of vendor.h returns.
inline void ThrowIf(const char* error) {
  if (error) throw std::runtime_error(std::string("the kernel could not be launched: ") + error);
}

// Runs body(thread) for at least `threads` threads, in whole blocks: the body masks the rest.
template <typename Body>
void Launch(void* stream, int64_t threads, const Body& body) {
  const int64_t blocks = CeilDiv(threads, kBlockSize);
  for (int64_t first = 0; first < blocks; first += kMaxBlocks) {
    ThrowIf(LaunchBlocks(stream, body, first, Min(kMaxBlocks, blocks - first)));
  }
}

template <typename T, int kCount>
struct PackOf {
  using Element = T;
  static constexpr int kSize = kCount;
};

// Calls f(PackOf<T, n>), where T is the first array's type and n elements make 16 bytes, if runs
// of `width` elements are all aligned to that in all of the arrays. Otherwise n is 1.
template <typename F>
void VisitPack(std::initializer_list<Array> arrays, int64_t width, F f) {
  VisitFloats(*arrays.begin(), [&](auto* data) {
    using T = std::remove_pointer_t<decltype(data)>;
    AreAligned(arrays, width * sizeof(T)) ? f(PackOf<T, 16 / sizeof(T)>{}) : f(PackOf<T, 1>{});
  });
}

// Calls f(PackOf<T, 1>), with one T for both 16-bit types.
template <typename F>
auto VisitScalar(DType dtype, F f) {
  if (dtype == DType::kFloat64) return f(PackOf<double, 1>{});
  return dtype == DType::kFloat32 ? f(PackOf<float, 1>{}) : f(PackOf<Any16, 1>{});
}

}  // namespace jaxdeform::gpu
