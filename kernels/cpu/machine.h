// What the CPU kernels may use of this machine.
#pragma once

#include "kernels/cpu/levels.h"
#include "kernels/cpu/loops.h"

namespace paddle_ext::cpu {

// A large output is usually fresh from the system, and its page faults cost several times what a
// kernel does. Only huge pages that lie wholly inside it are asked for, so no more memory is used.
// It is only advice, and may fail.
void PreferHugePages(void* output, int64_t bytes);

// OMP_NUM_THREADS, read at every call. The OpenMP runtime's own count is no guide: Paddle's
// executors reset it to 1 on their threads.
int ConfiguredThreads();

struct Machine {
  VectorLevel vector_level = BestVectorLevel();
  int threads = ConfiguredThreads();

  const Loops& loops() const { return LoopsOf(vector_level); }
};

}  // namespace paddle_ext::cpu
