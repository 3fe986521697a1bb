// Stands in for CUDA and HIP, so that the GPU kernels and their launch code run on a CPU.
#pragma once

#include <functional>
#include <stdexcept>

#include "kernels/numbers.h"

#define JD_DEVICE inline

namespace jaxdeform::gpu {
namespace simulator {

int Lane();
bool HasVectorAtomics();

// Offers `value` to the warp, waits for every other lane to do so, and returns all of the offers.
const uint64_t* Exchange(uint64_t value, int* warp_size = nullptr);

const char* Run(int64_t first_block, int64_t blocks, const std::function<void(int64_t)>& body);

template <typename T>
T ValueOfLane(T value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = Exchange(bits)[lane];
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

}  // namespace simulator

// Small, so that ordinary tests take several launches.
constexpr int64_t kMaxBlocks = 5;

template <typename T>
T Shuffle(T value, int lane, int width) {
  return simulator::ValueOfLane(value, simulator::Lane() / width * width + lane % width);
}

template <typename T>
T ShuffleXor(T value, int mask) {
  return simulator::ValueOfLane(value, simulator::Lane() ^ mask);
}

inline bool AnyInWarp(bool condition) {
  int warp_size;
  const uint64_t* votes = simulator::Exchange(condition, &warp_size);
  for (int lane = 0; lane < warp_size; ++lane) condition |= votes[lane] != 0;
  return condition;
}

// Lanes never overlap in time. What an atomic leaves open is its order, which the simulator varies.
template <typename A>
void AtomicAdd(A* to, A value) {
  *to += value;
}

using simulator::HasVectorAtomics;

inline void AtomicAdd4(float* to, const float (&values)[4]) {
  struct alignas(16) Quad {  // For UBSan to check.
    float value[4];
  };
  for (int i = 0; i < 4; ++i) reinterpret_cast<Quad*>(to)->value[i] += values[i];
}

template <typename Body>
const char* LaunchBlocks(void*, const Body& body, int64_t first_block, int64_t blocks) {
  return simulator::Run(first_block, blocks, body);
}

}  // namespace jaxdeform::gpu
