// The state of a warp, and how its lanes part and meet again.
#pragma once

#include <vector>

#include "launch.h"
#include "line.h"
#include "traffic.h"

namespace gpu_count {

// What memory and registers hold before they are written: a NaN in each float type, and far out of
// bounds as an index.
constexpr uint32_t kPoison = 0x7fff7fff;
// The driver keeps the start of each block's shared memory.
constexpr int kReservedShared = 1024;

struct Block {
  int index[3];
  std::vector<uint32_t> shared;
};

// Lanes that are at one place in the program, and what they wait for there.
struct Path {
  enum Wait { kNothing, kConvergence, kWarp, kBlock };

  int next;
  Mask lanes;
  Wait wait = kNothing;
  uint32_t key = 0;  // The barrier's number, or the lanes of a kWarp.
};

struct Warp {
  Warp(const Launch& launch, Cache& cache, Block& block, int first_thread);

  // These move some of the active lanes.
  void Jump(Mask lanes, int target);
  void Wait(Mask lanes, Path::Wait wait, uint32_t key);
  void Exit(Mask lanes);

  // Makes a path active, if there is one that can go on.
  bool Resume();
  // Lets go of all lanes that wait as `like` does, and joins those that are at one place.
  void Release(Path like);
  Mask Waiting(const Path& like) const;

  const Launch& launch;
  Cache& cache;
  Block& block;
  int first_thread;
  Counts* counts = nullptr;  // Of the instruction that is running.

  int next = 0;
  Mask active, alive;
  std::vector<Path> parked;
  bool yields = false;
  Mask convergence[16] = {};

  // A block barrier counts `votes`, and leaves one of the two counts in `barrier_result`.
  enum Reduction { kCount, kAll } reduction = kCount;
  Mask votes = 0;
  uint32_t barrier_result = kPoison;

  // A uniform register holds its value in every lane.
  std::vector<std::array<uint32_t, kLanes>> registers;
  Mask predicates[kUniformTrue + 1] = {};
  std::vector<uint32_t> stacks;
};

}  // namespace gpu_count
