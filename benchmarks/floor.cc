// The least that any Adam-like step must do: read four arrays and write three of them.
// `zero` leaves their values as they are, without the compiler knowing.
#include <cstdint>

extern "C" void one_pass(const float* __restrict grad, float* __restrict moment1,
                         float* __restrict moment2, float* __restrict weight, int64_t size,
                         int threads, float zero) {
#pragma omp parallel for simd num_threads(threads) schedule(static)
  for (int64_t i = 0; i < size; ++i) {
    moment1[i] += zero * grad[i];
    moment2[i] += zero * grad[i];
    weight[i] += zero * grad[i];
  }
}
