// Stands in for ThreadSanitizer's runtime, and counts the bytes of device memory that kernels touch.
#include <cstddef>
#include <cstdint>

#include "unittests/simt/simt.h"

namespace {

int64_t bytes_moved = 0;

void Count(const void* address, size_t bytes) {
  if (simt::IsDeviceMemory(address)) bytes_moved += static_cast<int64_t>(bytes);
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses, misc-use-internal-linkage)
#define COUNT_ACCESSES(bytes)                                            \
  void __tsan_read##bytes(void* address) { Count(address, bytes); }      \
  void __tsan_write##bytes(void* address) { Count(address, bytes); }

// Only one thread runs at a time.
#define PLAIN_ATOMICS(bits, T)                                                               \
  T __tsan_atomic##bits##_load(const T* address, int /*order*/) { return *address; }         \
  void __tsan_atomic##bits##_store(T* address, T value, int /*order*/) { *address = value; } \
  T __tsan_atomic##bits##_exchange(T* address, T value, int /*order*/) {                     \
    const T old = *address;                                                                  \
    *address = value;                                                                        \
    return old;                                                                              \
  }

extern "C" {

int64_t DeviceBytesMoved() { return bytes_moved; }

COUNT_ACCESSES(1)
COUNT_ACCESSES(2)
COUNT_ACCESSES(4)
COUNT_ACCESSES(8)
COUNT_ACCESSES(16)
PLAIN_ATOMICS(8, uint8_t)
PLAIN_ATOMICS(16, uint16_t)
PLAIN_ATOMICS(32, uint32_t)
PLAIN_ATOMICS(64, uint64_t)
void __tsan_read_range(void* address, size_t bytes) { Count(address, bytes); }
void __tsan_write_range(void* address, size_t bytes) { Count(address, bytes); }
void __tsan_init() {}
void __tsan_func_entry(void* /*caller*/) {}
void __tsan_func_exit() {}
void __tsan_vptr_update(void* /*address*/, void* /*value*/) {}
}
// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses, misc-use-internal-linkage)
