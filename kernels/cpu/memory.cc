#include "kernels/cpu/memory.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "kernels/numbers.h"

namespace jaxdeform::cpu {
namespace {

constexpr int64_t kPage = 4 << 10, kHugePage = 2 << 20;

std::atomic<int64_t> live_bytes{0}, peak_bytes{0};

}  // namespace

void AdviseHugePages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<intptr_t>(data);
  const int64_t begin = RoundUp(address, kHugePage);
  const int64_t end = (address + bytes) / kHugePage * kHugePage;
  // Ignore the result: if the kernel refuses the advice, the only cost is speed.
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void MapPages(const Threads& threads, void* data, int64_t bytes) {
  if (data == nullptr || bytes < 2 * kHugePage || threads.count() == 1) return;
  const int64_t lead = reinterpret_cast<intptr_t>(data) % kHugePage;
  threads.ForEach(CeilDiv(lead + bytes, kHugePage), [&](int64_t page, int) {
    const int64_t end = Min((page + 1) * kHugePage - lead, bytes);
    for (int64_t i = Max(page * kHugePage - lead, 0); i < end; i += kPage) {
      static_cast<volatile char*>(data)[i] = 0;
    }
  });
}

void* Allocate(int64_t count, int64_t element_bytes) {
  if (count < 0 || count > (int64_t{1} << 60) / element_bytes) throw std::bad_alloc();
  const int64_t alignment = count * element_bytes >= kHugePage ? kHugePage : kCacheLine;
  const int64_t bytes = RoundUp(Max(count * element_bytes, 1), alignment);
  void* data = std::aligned_alloc(alignment, bytes);
  if (data == nullptr) throw std::bad_alloc();
  AdviseHugePages(data, bytes);
  const int64_t live = live_bytes += count * element_bytes;
  for (int64_t peak = peak_bytes; peak < live && !peak_bytes.compare_exchange_weak(peak, live);) {
  }
  return data;
}

void Free(void* data, int64_t bytes) {
  std::free(data);
  live_bytes -= bytes;
}

int64_t TakePeakBytes() { return peak_bytes.exchange(live_bytes); }

}  // namespace jaxdeform::cpu
