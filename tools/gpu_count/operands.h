// Reads and writes an operand in all 32 lanes at once, as a given type.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "warp.h"

namespace gpu_count {

// A bool takes a word, so that loops over lanes vectorise.
template <typename T>
using Lanes = std::array<std::conditional_t<std::is_same_v<T, bool>, uint32_t, T>, kLanes>;
template <typename T>
using BitsOf = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

inline void Require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(message);
}

inline float Flush(float x) { return std::abs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }

inline Mask MaskOf(const Warp& warp, const Operand& predicate) {
  return warp.predicates[predicate.index] ^ (predicate.inverted ? ~Mask{0} : 0);
}

inline void SetMask(Warp& warp, const Operand& predicate, Mask lanes, Mask values) {
  if (predicate.index == kTrue || predicate.index == kUniformTrue) return;
  if (predicate.index >= kFirstUniformPredicate) lanes = ~Mask{0};
  warp.predicates[predicate.index] = (warp.predicates[predicate.index] & ~lanes) | (values & lanes);
}

// The register `step` places after `index`. For a zero register (RZ or URZ) it is the same one.
inline int After(int index, int step) {
  return index == kZero || index == kUniformZero ? index : index + step;
}

inline uint64_t ReadConstant(const Launch& launch, int bank, int64_t offset, int bytes) {
  Require(bank == 0 || bank == 2, "unknown constant bank");
  const int64_t size = bank ? launch.table_bytes : launch.constant_bytes;
  Require(offset >= 0 && offset + bytes <= size, "a constant is out of bounds");
  Require(offset % bytes == 0, "a constant is misaligned");
  uint64_t bits = 0;
  std::memcpy(&bits, (bank ? launch.tables : launch.constants) + offset, bytes);
  return bits;
}

template <typename T>
[[gnu::noinline]] Lanes<T> Read(const Warp& warp, const Operand& operand) {
  if constexpr (std::is_same_v<T, bool>) {
    Lanes<T> flags;
    const Mask mask = MaskOf(warp, operand);
    for (int i = 0; i < kLanes; ++i) flags[i] = mask >> i & 1;
    return flags;
  } else {
    using Bits = BitsOf<T>;
    constexpr Bits kSign = Bits{1} << (8 * sizeof(T) - 1);
    Lanes<Bits> bits;
    if (operand.kind == Operand::kRegister) {
      const auto &low = warp.registers[operand.index],
                 &high = warp.registers[After(operand.index, 1)];
      for (int i = 0; i < kLanes; ++i) bits[i] = Bits(low[i] | uint64_t{high[i]} << 32);
    } else if (operand.kind == Operand::kConstant) {
      bits.fill(ReadConstant(warp.launch, operand.bank, operand.value, sizeof(T)));
    } else {
      // A double's literal is its high word.
      bits.fill(Bits(operand.value) << (std::is_same_v<T, double> ? 32 : 0));
    }
    if (operand.absolute | operand.negated | operand.inverted) {
      for (Bits& x : bits) {
        if constexpr (std::is_floating_point_v<T>) {
          x = (x & ~(operand.absolute ? kSign : 0)) ^ (operand.negated ? kSign : 0);
        } else {
          x = ~x + operand.negated;
        }
      }
    }
    return std::bit_cast<Lanes<T>>(bits);
  }
}

inline void WriteWord(Warp& warp, int index, Mask lanes, const Lanes<uint32_t>& words) {
  if (index == kZero || index == kUniformZero) return;
  auto& to = warp.registers[index];
  if (index >= kFirstUniform) {
    to.fill(words[std::countr_zero(lanes)]);
  } else if (lanes == ~Mask{0}) {
    to = words;
  } else {
    for (int i = 0; i < kLanes; ++i) {
      const uint32_t chosen = -(lanes >> i & 1);
      to[i] = (words[i] & chosen) | (to[i] & ~chosen);
    }
  }
}

template <typename T>
[[gnu::noinline]] void Write(Warp& warp, const Operand& operand, Mask lanes,
                             const Lanes<T>& values) {
  if constexpr (std::is_same_v<T, bool>) {
    Mask mask = 0;
    for (int i = 0; i < kLanes; ++i) mask |= values[i] << i;
    SetMask(warp, operand, lanes, mask);
  } else {
    const auto bits = std::bit_cast<Lanes<BitsOf<T>>>(values);
    for (size_t word = 0; word < sizeof(T) / 4; ++word) {
      Lanes<uint32_t> words;
      for (int i = 0; i < kLanes; ++i) words[i] = bits[i] >> 32 * word;
      WriteWord(warp, After(operand.index, word), lanes, words);
    }
  }
}

// Applies f in every lane, including inactive ones, so f must be safe on any input.
template <typename T, typename F, typename... Arguments>
Lanes<T> Apply(F f, const Arguments&... arguments) {
  Lanes<T> results;
  for (int i = 0; i < kLanes; ++i) results[i] = T(f(arguments[i]...));
  return results;
}

}  // namespace gpu_count
