// Workspace allocation, and ways to make the page faults on XLA's fresh buffers cheaper.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/cpu/threads.h"

namespace jaxdeform::cpu {

constexpr int64_t kCacheLine = 64;

// A pointer stored as an integer, so that SIMD vectors can hold it.
using Address = uint64_t;
inline Address AddressOf(const void* data) { return reinterpret_cast<uintptr_t>(data); }

// Asks for 2 MiB pages for a large buffer that is about to be written. Faulting it in 4 KiB at a
// time takes several times as long as any of the kernels.
void AdviseHugePages(void* data, int64_t bytes);

// Pre-faults a buffer that several threads are about to write, with one thread per huge page.
// Otherwise the threads would fault on the same page together, the OS would zero a page for each,
// and all but one would be discarded. This overwrites the buffer's contents.
void MapPages(const Threads& threads, void* data, int64_t bytes);

// Returns uninitialised memory, aligned to a cache line. Throws std::bad_alloc.
void* Allocate(int64_t count, int64_t element_bytes);
void Free(void* data, int64_t bytes);

// Returns the peak number of bytes allocated in the whole process since the previous call.
int64_t TakePeakBytes();

template <typename T>
class Buffer {
 public:
  // Makes room for `count` elements. Growing discards the contents.
  T* Reserve(int64_t count) {
    if (!data_ || count > data_.get_deleter().count) {
      data_.reset();
      data_ = {static_cast<T*>(Allocate(count, sizeof(T))), Deleter{count}};
    }
    return data_.get();
  }

  T* Zeros(int64_t count) {
    T* data = Reserve(count);
    std::uninitialized_fill_n(data, count, T{});
    return data;
  }

  T* data() const { return data_.get(); }

 private:
  struct Deleter {
    int64_t count;
    void operator()(T* data) const { Free(data, count * sizeof(T)); }
  };
  std::unique_ptr<T, Deleter> data_;
};

// One T per worker thread, constructed by that worker on first use.
template <typename T>
class PerWorker {
 public:
  explicit PerWorker(const Threads& threads) : items_(threads.count()) {}

  template <typename... Args>
  T& Get(int worker, const Args&... args) {
    if (!items_[worker]) items_[worker] = std::make_unique<T>(args...);
    return *items_[worker];
  }

 private:
  std::vector<std::unique_ptr<T>> items_;
};

}  // namespace jaxdeform::cpu
