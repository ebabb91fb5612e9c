// The sanitizers' hooks, which do nothing unless their runtime is loaded. The emulator itself is
// never instrumented: the sanitizers see only the kernels, and the order that CUDA promises them.
#pragma once

#include <cstddef>

// NOLINTBEGIN(bugprone-reserved-identifier)
#pragma GCC visibility push(default)
extern "C" {
[[gnu::weak]] void __asan_poison_memory_region(const volatile void* begin, size_t size);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* begin, size_t size);
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** saved, const void* stack, size_t size);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* saved, const void** stack, size_t* size);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
}
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier)

namespace simt {

// Tells ThreadSanitizer that what came before a Signal happens before what follows an Observe.
class OrderingEdge {
 public:
  void Signal() {
    if (__tsan_release != nullptr) __tsan_release(this);
  }
  void Observe() {
    if (__tsan_acquire != nullptr) __tsan_acquire(this);
  }

 private:
  [[maybe_unused]] void* unique_address_ = nullptr;
};

}  // namespace simt
