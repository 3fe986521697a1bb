// The launch that machine.py passes to the interpreter. Keep the structures there in step.
#pragma once

#include <cstdint>

namespace gpu_count {

// Global memory that a launch may touch.
struct Buffer {
  uint64_t address;
  int64_t bytes;
  bool is_writable;
};

struct Launch {
  const char* const* lines;
  int64_t line_count;
  const char* constants;  // Bank 0: the sizes of the launch, and the parameters.
  int64_t constant_bytes;
  const char* tables;  // Bank 2: the compiler's constants, such as jump tables.
  int64_t table_bytes;
  const Buffer* buffers;
  int64_t buffer_count;
  int32_t grid[3], block[3];
  int64_t registers, shared_bytes, stack_bytes;
  int64_t resident_blocks, cache_bytes;  // Per SM.
};

constexpr int kMessageBytes = 1024;

}  // namespace gpu_count
