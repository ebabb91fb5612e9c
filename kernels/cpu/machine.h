// What the CPU kernels may use of this machine.
#pragma once

#include <cstdint>

#include "kernels/cpu/loops.h"
#include "kernels/cpu/norm_loops.h"

namespace paddle_ext::cpu {

enum class VectorLevel : uint8_t { kBaseline, kAvx2, kAvx512 };

VectorLevel BestVectorLevel();

// OMP_NUM_THREADS, read at every call. The OpenMP runtime's own count is no guide: Paddle's
// executors reset it to 1 on their threads.
int ConfiguredThreads();

struct Machine {
  VectorLevel vector_level = BestVectorLevel();
  int threads = ConfiguredThreads();

  const Loops& loops() const;
  const NormLoops& norm_loops() const;
};

}  // namespace paddle_ext::cpu
