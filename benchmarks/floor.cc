// The least that any Adam-like step must do: read four arrays and write three of them.
#include <cstdint>

extern "C" void one_pass(const float* __restrict grad, float* __restrict moment1,
                         float* __restrict moment2, float* __restrict weight, int64_t size,
                         int threads) {
#pragma omp parallel for simd num_threads(threads) schedule(static)
  for (int64_t i = 0; i < size; ++i) {
    moment1[i] += grad[i];
    moment2[i] += grad[i];
    weight[i] += grad[i];
  }
}
