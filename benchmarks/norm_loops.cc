// Forward and backward on float32 buffers that exist already, with no Python between them.
#include "kernels/cpu/norm/norm.h"

using namespace paddle_ext;

// `columns` has room for the scale, the bias and their gradients.
extern "C" void ours(float* x, const float* out_grad, float* out, float* x_grad, float* columns,
                     int64_t size, int64_t width, bool centred) {
  const auto column = [&](int i) { return Span{columns + i * width, width, Element::kFloat32}; };
  const norm::Problem problem{{x, size, Element::kFloat32}, width, column(0), 1e-5, centred};
  cpu::Normalize(norm::Forward{problem, centred ? column(1) : Span{}, out});
  cpu::Normalize(
      norm::Backward{problem, out_grad, x_grad, column(2), centred ? column(3) : Span{}});
}

// The floor: forward reads one array and writes one, and backward reads two and writes one.
extern "C" void traffic(const float* __restrict x, const float* __restrict out_grad,
                        float* __restrict out, float* __restrict x_grad, int64_t size,
                        int threads) {
#pragma omp parallel for simd num_threads(threads) schedule(static)
  for (int64_t i = 0; i < size; ++i) out[i] = 2 * x[i];
#pragma omp parallel for simd num_threads(threads) schedule(static)
  for (int64_t i = 0; i < size; ++i) x_grad[i] = x[i] + out_grad[i];
}
