// Fast division by a value that is fixed before a kernel starts. GPUs have no integer divide
// instruction.
#pragma once

#include "kernels/numbers.h"

namespace jaxdeform {

// Granlund and Montgomery's method. For every n below 2^32:
//   shift = ceil(log2(divisor))
//   multiplier = floor(2^32 * (2^shift - divisor) / divisor) + 1
//   n / divisor = (n + (n * multiplier >> 32)) >> shift
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(value) {  // `value` must be positive.
    while (shift_ < 32 && (int64_t{1} << shift_) < value) ++shift_;
    if (value >> 32 == 0) {
      multiplier_ = (((uint64_t{1} << shift_) - value) << 32) / value + 1;
    }
  }

  JD_INLINE int64_t value() const { return value_; }

  // Returns n / divisor, and leaves the remainder in n.
  JD_INLINE uint32_t Divide(uint32_t& n) const {
    const uint32_t quotient = (n + (WideProduct(n, multiplier_) >> 32)) >> shift_;
    n -= quotient * uint32_t(value_);
    return quotient;
  }

  // The same for a 32-bit n below 2^31 and a divisor up to 2^31. The sum then has no carry, which
  // halves the instructions.
  JD_INLINE uint32_t DivideShort(uint32_t& n) const {
    const uint32_t quotient = (n + uint32_t(WideProduct(n, multiplier_) >> 32)) >> shift_;
    n -= quotient * uint32_t(value_);
    return quotient;
  }
  JD_INLINE int64_t DivideShort(int64_t& n) const { return Divide(n); }

  // The same for any non-negative 64-bit n. From 2^32 up it falls back on ordinary division.
  JD_INLINE int64_t Divide(int64_t& n) const {
    if (n >> 32 != 0) {
      const int64_t quotient = n / value_;
      n -= quotient * value_;
      return quotient;
    }
    uint32_t low = n;
    const uint32_t quotient = Divide(low);
    n = low;
    return quotient;
  }

 private:
  int64_t value_ = 1;
  uint32_t multiplier_ = 0, shift_ = 0;
};

}  // namespace jaxdeform
