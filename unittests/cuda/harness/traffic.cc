// Stands in for ThreadSanitizer's runtime, and counts the bytes that kernels read and write.
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace {

struct Watched {
  uintptr_t begin;
  size_t bytes;
};

std::vector<Watched> watched;
int64_t bytes_moved = 0;

void Count(const void* address, size_t bytes) {
  for (const Watched& range : watched) {
    if (reinterpret_cast<uintptr_t>(address) - range.begin < range.bytes) {
      bytes_moved += static_cast<int64_t>(bytes);
      return;
    }
  }
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses, misc-use-internal-linkage)
#define COUNT_ACCESSES(bytes)                                             \
  void __tsan_read##bytes(const void* address) { Count(address, bytes); } \
  void __tsan_write##bytes(const void* address) { Count(address, bytes); }

// Only one thread runs at a time.
#define PLAIN_ATOMICS(bits, T)                                                               \
  T __tsan_atomic##bits##_load(const T* address, int /*order*/) { return *address; }         \
  void __tsan_atomic##bits##_store(T* address, T value, int /*order*/) { *address = value; } \
  T __tsan_atomic##bits##_exchange(T* address, T value, int /*order*/) {                     \
    const T old = *address;                                                                  \
    *address = value;                                                                        \
    return old;                                                                              \
  }                                                                                          \
  int __tsan_atomic##bits##_compare_exchange_strong(T* address, T* expected, T value,        \
                                                    int /*order*/, int /*failure_order*/) {  \
    const bool matches = *address == *expected;                                              \
    if (matches) *address = value;                                                           \
    if (!matches) *expected = *address;                                                      \
    return matches ? 1 : 0;                                                                  \
  }

extern "C" {

void WatchBytes(uintptr_t begin, size_t bytes) { watched.push_back({begin, bytes}); }

int64_t StopWatching() {
  watched.clear();
  return std::exchange(bytes_moved, 0);
}

COUNT_ACCESSES(1)
COUNT_ACCESSES(2)
COUNT_ACCESSES(4)
COUNT_ACCESSES(8)
COUNT_ACCESSES(16)
PLAIN_ATOMICS(8, uint8_t)
PLAIN_ATOMICS(16, uint16_t)
PLAIN_ATOMICS(32, uint32_t)
PLAIN_ATOMICS(64, uint64_t)
void __tsan_read_range(const void* address, size_t bytes) { Count(address, bytes); }
void __tsan_write_range(const void* address, size_t bytes) { Count(address, bytes); }
void __tsan_init() {}
void __tsan_func_entry(void* /*caller*/) {}
void __tsan_func_exit() {}
void __tsan_vptr_update(void* /*address*/, void* /*value*/) {}
}
// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses, misc-use-internal-linkage)
