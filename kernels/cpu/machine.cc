#include "kernels/cpu/machine.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <thread>

namespace paddle_ext::cpu {

VectorLevel BestVectorLevel() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return VectorLevel::kAvx512;
  // Every CPU with AVX2 also has F16C, which that level uses for float16.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return VectorLevel::kAvx2;
#endif
  return VectorLevel::kBaseline;
}

int ConfiguredThreads() {
  constexpr long kMostThreads = 1024;
  const char* setting = std::getenv("OMP_NUM_THREADS");
  const long threads =
      setting != nullptr ? std::strtol(setting, nullptr, 10) : std::thread::hardware_concurrency();
  return static_cast<int>(std::clamp(threads, 1L, kMostThreads));
}

void PreferHugePages(void* output, int64_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  size_t size = bytes;
  if (output == nullptr || std::align(kHugePage, kHugePage, output, size) == nullptr) return;
  madvise(output, size / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace paddle_ext::cpu
