// Conversions for float16 and, if `is_brain`, bfloat16.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace gpu_count {

// Converts the low 16 bits of `bits` to float.
inline float Widen(uint32_t bits, bool is_brain) {
  return is_brain ? std::bit_cast<float>(bits << 16) : std::bit_cast<_Float16>(uint16_t(bits));
}

// Rounds to the nearest 16-bit float, with ties to even.
inline uint32_t Narrow(double x, bool is_brain) {
  if (x != x) return 0x7fff;
  if (!is_brain) return std::bit_cast<uint16_t>(_Float16(x));
  // Round to float with round-to-odd first, which avoids a double-rounding error.
  const float nearest = x;
  uint32_t bits = std::bit_cast<uint32_t>(nearest);
  if (nearest != x) bits = (bits - (std::abs(nearest) > std::abs(x))) | 1;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace gpu_count
