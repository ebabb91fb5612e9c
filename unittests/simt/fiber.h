#pragma once

#include <array>
#include <cstddef>

namespace simt {

// A stack that can be left and resumed. It stays on the OS thread that made it, and is never freed.
class Fiber {
 public:
  // The calling OS thread's own stack.
  Fiber();
  // `entry` runs when the fiber is first resumed, and must not return.
  explicit Fiber(void (*entry)());
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Leaves this fiber, which must be the running one, until another switches back to it.
  void SwitchTo(Fiber* next);

 private:
  [[noreturn]] void Resume();
  static void Begin();

  void (*entry_)() = nullptr;
  bool begun_ = false;
  void* stack_ = nullptr;
  size_t stack_size_ = 0;
  std::array<void*, 5> jump_buffer_{};
  void* asan_state_ = nullptr;
  void* tsan_state_ = nullptr;
};

}  // namespace simt
