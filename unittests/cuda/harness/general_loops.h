// The functions of kernel_module/formulas.h, on the GPU.
#pragma once

#include "kernels/base/span.h"
#include "kernels/gpu/stream.h"

namespace paddle_ext {

void ElementsOnGpu(gpu::Stream stream, Span x, const void* y, void* product, void* root);
void RowsOnGpu(gpu::Stream stream, Span x, const void* weight, void* out, void* totals,
               int64_t rows, int64_t width);
// Of one row of floats. The copy is float16.
void CopyThenNegateOnGpu(gpu::Stream stream, Span x, void* copy);

}  // namespace paddle_ext
