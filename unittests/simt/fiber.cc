#include "unittests/simt/fiber.h"

#include <pthread.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "unittests/simt/fatal.h"
#include "unittests/simt/sanitizers.h"

namespace simt {
namespace {

// Kernels need little, but a sanitizer writes its report on this stack.
constexpr size_t kStackSize = size_t{256} << 10;
// Without this flag, every switch would order the two fibers and hide their races.
constexpr unsigned kTsanNoSync = 1;

Fiber* beginning = nullptr;

void FinishSwitch(void* asan_state) {
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(asan_state, nullptr, nullptr);
  }
}

}  // namespace

Fiber::Fiber() : begun_(true) {
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) Fatal("cannot find the thread's stack");
  pthread_attr_getstack(&attributes, &stack_, &stack_size_);
  pthread_attr_destroy(&attributes);
  if (__tsan_get_current_fiber != nullptr) tsan_state_ = __tsan_get_current_fiber();
}

Fiber::Fiber(void (*entry)()) : entry_(entry), stack_size_(kStackSize) {
  const size_t guard = getpagesize();
  void* mapping = mmap(nullptr, guard + kStackSize, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED || mprotect(mapping, guard, PROT_NONE) != 0) Fatal("out of stacks");
  stack_ = static_cast<char*>(mapping) + guard;
  if (__tsan_create_fiber != nullptr) tsan_state_ = __tsan_create_fiber(0);
}

// The compiler's own jumps: swapcontext makes a system call, and the sanitizers intercept longjmp.
[[gnu::noinline]] void Fiber::SwitchTo(Fiber* next) {
  if (__builtin_setjmp(jump_buffer_.data()) == 0) {
    if (__sanitizer_start_switch_fiber != nullptr) {
      __sanitizer_start_switch_fiber(&asan_state_, next->stack_, next->stack_size_);
    }
    if (__tsan_switch_to_fiber != nullptr) __tsan_switch_to_fiber(next->tsan_state_, kTsanNoSync);
    next->Resume();
  }
  FinishSwitch(asan_state_);
}

[[gnu::noinline]] void Fiber::Resume() {
  if (begun_) __builtin_longjmp(jump_buffer_.data(), 1);
  begun_ = true;
  beginning = this;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack_;
  context.uc_stack.ss_size = stack_size_;
  context.uc_link = nullptr;
  makecontext(&context, Begin, 0);
  setcontext(&context);
  Fatal("cannot start a fiber");
}

void Fiber::Begin() {
  FinishSwitch(nullptr);
  beginning->entry_();
}

}  // namespace simt
