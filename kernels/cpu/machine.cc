#include "kernels/cpu/machine.h"

#include <algorithm>
#include <cstdlib>
#include <thread>

namespace paddle_ext::cpu {

VectorLevel BestVectorLevel() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return VectorLevel::kAvx512;
  // Every CPU with AVX2 also has F16C, which that level uses for float16.
  if (__builtin_cpu_supports("avx2")) return VectorLevel::kAvx2;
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

const Loops& Machine::loops() const {
#ifdef __x86_64__
  if (vector_level == VectorLevel::kAvx512) return avx512::kLoops;
  if (vector_level == VectorLevel::kAvx2) return avx2::kLoops;
#endif
  return baseline::kLoops;
}

const NormLoops& Machine::norm_loops() const {
#ifdef __x86_64__
  if (vector_level == VectorLevel::kAvx512) return avx512::kNormLoops;
  if (vector_level == VectorLevel::kAvx2) return avx2::kNormLoops;
#endif
  return baseline::kNormLoops;
}

}  // namespace paddle_ext::cpu
