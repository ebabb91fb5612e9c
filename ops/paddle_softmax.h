// What Paddle's CPU softmax makes of NaN and of infinities depends on the row's length and on the
// CPU, and models rely on it. So the ops that stand in for it send such rows through its kernel.
#pragma once

#include <cstdint>
#include <memory>

#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/kernels/softmax_kernel.h"

namespace ext_ops {

inline void PaddleSoftmax(const phi::CPUContext& dev_ctx, float* row, int64_t size) {
  phi::DenseTensor borrowed(
      std::make_shared<phi::Allocation>(row, size * sizeof(float), phi::CPUPlace()),
      phi::DenseTensorMeta(phi::DataType::FLOAT32, common::make_ddim({1, size})));
  phi::SoftmaxKernel<float>(dev_ctx, borrowed, -1, &borrowed);
}

}  // namespace ext_ops
