#include "unittests/cuda/harness/general_loops.h"

#include "kernels/base/loops.cuh"
#include "unittests/kernel_module/formulas.h"

namespace paddle_ext {
namespace {

// The two passes have packs of different sizes.
struct CopyThenNegate {
  float* x;
  Float16* copy;

  template <typename Row>
  PADDLE_EXT_INLINE void operator()(const Row& row) const {
    const float* input = x + row.begin;
    row.Map([](float& out, float x) { out = x; }, copy + row.begin, input);
    row.Map([](float& out, float x) { out = -x; }, x + row.begin, input);
  }
};

}  // namespace

void CopyThenNegateOnGpu(gpu::Stream stream, Span x, void* copy) {
  ForEachRow(stream, 1, x.size,
             CopyThenNegate{static_cast<float*>(x.data), static_cast<Float16*>(copy)});
}

void ElementsOnGpu(gpu::Stream stream, Span x, const void* y, void* product, void* root) {
  RunElements(stream, x, y, product, root);
}

void RowsOnGpu(gpu::Stream stream, Span x, const void* weight, void* out, void* totals,
               int64_t rows, int64_t width) {
  RunRows(stream, x, weight, out, totals, rows, width);
}

}  // namespace paddle_ext
