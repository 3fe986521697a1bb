// The sizes that the kernels are compiled with, and that the planner must therefore know.
#pragma once

#include "kernels/numbers.h"

namespace jaxdeform::gpu {

constexpr int kBlockSize = 256;
constexpr int kMaxGroup = 32;  // Lanes. A warp has one such group, or two on some AMD GPUs.

// Rows up to this wide can have a thread for each point.
constexpr int kMostPointChannels = 4;

// The samples that a thread of the merged scatter locates. Those of a block take 40 KiB of shared
// memory.
JD_INLINE constexpr int MergedSamplesPerThread(int corners) { return corners == 4 ? 4 : 8; }
// Its bins are pixels, wrapped round a square of this side.
constexpr int kMergedBinsSide = 32;

// The most rows and entries that a block of the banded scatter holds, in 48 KiB of shared memory.
constexpr int kBandRows = 4096, kBandEntries = 8000;
// An entry's number shares a word with its place in the block.
constexpr int kBandPlaceBits = 13, kBandNumberBits = 32 - kBandPlaceBits;

// The radix sort gives each group so many keys, and takes at most so many bits in a pass.
constexpr int kSortTile = 2048, kMaxDigitBits = 8;

// The base-2 logarithm of the smallest group that has a lane for each item, or of the largest.
inline int GroupBits(int64_t items) {
  int bits = 0;
  while ((1 << bits) < Min(items, kMaxGroup)) ++bits;
  return bits;
}

}  // namespace jaxdeform::gpu
