// The cost of a warp's memory access: sectors, wavefronts, and misses in a model of L1.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <unordered_map>

namespace gpu_count {

constexpr int kLanes = 32;
using Mask = uint32_t;  // A bit for each lane.
using Addresses = std::array<uint64_t, kLanes>;

template <typename F>
void ForEachLane(Mask lanes, F f) {
  for (; lanes; lanes &= lanes - 1) f(__builtin_ctz(lanes));
}

// One instruction's counts, summed over all warps. `Counts` in machine.py has the same fields.
struct Counts {
  int64_t instructions, wavefronts, load_sectors, l2_sectors, store_sectors, atomic_sectors,
      local_accesses;
};

// A fully associative LRU cache, with lines of four 32-byte sectors.
class Cache {
 public:
  explicit Cache(int64_t bytes) : capacity_(bytes / 128) {}

  // `sectors` is a bit mask of the line's sectors. Returns the mask of those that missed.
  unsigned Load(uint64_t line, unsigned sectors);

 private:
  struct Entry {
    uint64_t line;
    unsigned sectors;
  };
  size_t capacity_;
  std::list<Entry> by_recency_;
  std::unordered_map<uint64_t, std::list<Entry>::iterator> by_line_;
};

// The distinct 128-byte lines that an access touches, and the sectors of each.
struct Footprint {
  Footprint(const Addresses& addresses, Mask lanes);
  int Sectors() const;

  int size = 0;
  uint64_t lines[kLanes];
  unsigned sectors[kLanes];
};

// Models coalescing. A wavefront moves 128 bytes, so 8-byte and 16-byte accesses are issued per
// half or quarter of a warp. Each such part costs one wavefront per cache line that it touches.
int GlobalWavefronts(const Addresses& addresses, Mask lanes, int bytes);

// Models bank conflicts. Each part of the warp costs as many wavefronts as its busiest bank has
// distinct words. Parts are twice as large if neighbouring lanes read the same address in pairs.
// Atomics on the same word are serialised rather than broadcast.
int SharedWavefronts(const Addresses& addresses, Mask lanes, int bytes, bool is_atomic);

}  // namespace gpu_count
