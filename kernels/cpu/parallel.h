#pragma once

#include <algorithm>
#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "kernels/span.h"

namespace paddle_ext::cpu {

// The unit of work, in elements. Sums are taken per block and added in block order, so they do not
// depend on which threads computed them.
constexpr int64_t kBlock = 32768;

constexpr int64_t BlockCount(int64_t size) { return (size + kBlock - 1) / kBlock; }

inline Span BlockOf(Span span, int64_t index) {
  return span.Part(index * kBlock, std::min(kBlock, span.size - index * kBlock));
}

// Treats denormals as zero on this thread while it lives. A moment whose gradient stays zero
// decays into them and never leaves, and many CPUs take a hundred times longer over each.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(ReadMode()) { WriteMode(saved_ | kFlushBits); }
  ~FlushDenormals() { WriteMode(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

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

// Calls body(i) for i in [0, count). Each thread takes one run of consecutive indices, and the same
// run whenever the count is the same, so a second pass finds its data in its own cache. `body`
// must not throw.
template <typename Body>
void ParallelFor(int threads, int64_t count, const Body& body) {
  const int64_t runs = std::min<int64_t>(threads, count);
  const auto take = [&](int64_t run) {
    const FlushDenormals flush;
    for (int64_t i = count * run / runs; i < count * (run + 1) / runs; ++i) body(i);
  };
  if (runs == 1) take(0);
  if (runs <= 1) return;
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int64_t run = 0; run < runs; ++run) take(run);
}

}  // namespace paddle_ext::cpu
