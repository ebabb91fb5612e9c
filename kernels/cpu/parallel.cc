#include "kernels/cpu/parallel.h"

namespace paddle_ext::cpu {

void RunOnThreads(int threads, int64_t runs, void (*take)(const void*, int64_t), const void* work) {
  if (runs == 1) take(work, 0);
  if (runs <= 1) return;
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int64_t run = 0; run < runs; ++run) take(work, run);
}

}  // namespace paddle_ext::cpu
