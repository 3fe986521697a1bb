// What a warp's access to memory costs: sectors, wavefronts, and misses in a model of L1.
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

// Of one instruction, over all warps. The same fields as `Counts` in machine.py.
struct Counts {
  int64_t instructions, wavefronts, load_sectors, l2_sectors, store_sectors, atomic_sectors,
      local_accesses;
};

// Fully associative, least recently used first out, with lines of four 32-byte sectors.
class Cache {
 public:
  explicit Cache(int64_t bytes) : capacity_(bytes / 128) {}

  // Returns those of the line's `sectors`, a bit each, that had to be fetched.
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

// A wavefront moves 128 bytes, so lanes that take 8 or 16 bytes go in halves or quarters of a warp.
// Each such part takes a wavefront for each of its lines.
int GlobalWavefronts(const Addresses& addresses, Mask lanes, int bytes);

// Each part takes as many as its busiest bank has distinct words. Parts are twice as large if
// neighbouring lanes read the same address. Atomics on one word do not share a wavefront.
int SharedWavefronts(const Addresses& addresses, Mask lanes, int bytes, bool is_atomic);

}  // namespace gpu_count
