#include "unittests/cuda/harness/general_loops.h"

#include "kernels/base/loops.cuh"
#include "unittests/kernel_module/formulas.h"

namespace paddle_ext {

void ElementsOnGpu(gpu::Stream stream, Span x, const void* y, void* product, void* root) {
  RunElements(stream, x, y, product, root);
}

void RowsOnGpu(gpu::Stream stream, Span x, const void* weight, void* out, void* totals,
               int64_t rows, int64_t width) {
  RunRows(stream, x, weight, out, totals, rows, width);
}

}  // namespace paddle_ext
