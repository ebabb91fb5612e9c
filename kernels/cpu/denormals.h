#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace paddle_ext::cpu {

enum class Denormals : uint8_t { kKeep, kFlush };

// Sets whether this thread treats denormals as zero, while it lives.
class DenormalMode {
 public:
  explicit DenormalMode(Denormals mode) : saved_(ReadMode()) {
    WriteMode(mode == Denormals::kFlush ? saved_ | kFlushBits : saved_ & ~kFlushBits);
  }
  ~DenormalMode() { WriteMode(saved_); }
  DenormalMode(const DenormalMode&) = delete;
  DenormalMode& operator=(const DenormalMode&) = delete;

  static Denormals Current() {
    return (ReadMode() & kFlushBits) != 0 ? Denormals::kFlush : Denormals::kKeep;
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushBits = 0x8040;  // MXCSR.FTZ and DAZ
  static uint64_t ReadMode() { return _mm_getcsr(); }
  static void WriteMode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushBits = uint64_t{1} << 24;  // FPCR.FZ
  static uint64_t ReadMode() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void WriteMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlushBits = 0;
  static uint64_t ReadMode() { return 0; }
  static void WriteMode(uint64_t /*mode*/) {}
#endif

  uint64_t saved_;
};

}  // namespace paddle_ext::cpu
