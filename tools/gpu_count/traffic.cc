#include "traffic.h"

#include <algorithm>
#include <bit>

namespace gpu_count {
namespace {

template <typename F>
int SumOverParts(Mask lanes, int part_size, F cost) {
  const Mask part = ~Mask{0} >> (kLanes - part_size);
  int total = 0;
  for (int first = 0; first < kLanes; first += part_size) total += cost(lanes & part << first);
  return total;
}

bool ArePaired(const Addresses& addresses, Mask lanes, int distance) {
  bool paired = true;
  ForEachLane(lanes, [&](int lane) {
    paired &= !(lanes >> (lane ^ distance) & 1) || addresses[lane] == addresses[lane ^ distance];
  });
  return paired;
}

}  // namespace

unsigned Cache::Load(uint64_t line, unsigned sectors) {
  const auto [found, is_new] = by_line_.try_emplace(line);
  if (is_new) found->second = by_recency_.insert(by_recency_.begin(), {line, 0});
  by_recency_.splice(by_recency_.begin(), by_recency_, found->second);
  const unsigned missing = sectors & ~found->second->sectors;
  found->second->sectors |= sectors;
  if (by_recency_.size() > capacity_) {
    by_line_.erase(by_recency_.back().line);
    by_recency_.pop_back();
  }
  return missing;
}

Footprint::Footprint(const Addresses& addresses, Mask lanes) {
  ForEachLane(lanes, [&](int lane) {
    const uint64_t line = addresses[lane] / 128;
    int at = size - 1;
    while (at >= 0 && lines[at] != line) --at;
    if (at < 0) at = size++, lines[at] = line, sectors[at] = 0;
    sectors[at] |= 1u << (addresses[lane] / 32 % 4);
  });
}

int Footprint::Sectors() const {
  int total = 0;
  for (int i = 0; i < size; ++i) total += std::popcount(sectors[i]);
  return total;
}

int GlobalWavefronts(const Addresses& addresses, Mask lanes, int bytes) {
  return SumOverParts(lanes, std::min(kLanes, 128 / bytes),
                      [&](Mask part) { return Footprint(addresses, part).size; });
}

int SharedWavefronts(const Addresses& addresses, Mask lanes, int bytes, bool is_atomic) {
  const int width = std::max(bytes, 4), banks = 128 / width;
  const bool paired =
      bytes > 4 && !is_atomic && (ArePaired(addresses, lanes, 1) || ArePaired(addresses, lanes, 2));
  return SumOverParts(lanes, paired ? 2 * banks : banks, [&](Mask part) {
    uint32_t words[kLanes][kLanes];
    int depths[kLanes] = {}, deepest = 0;
    ForEachLane(part, [&](int lane) {
      const uint32_t word = uint32_t(addresses[lane]) / width, bank = word & (banks - 1);
      uint32_t* end = words[bank] + depths[bank];
      if (!is_atomic && std::find(words[bank], end, word) != end) return;
      *end = word;
      deepest = std::max(deepest, ++depths[bank]);
    });
    return deepest;
  });
}

}  // namespace gpu_count
