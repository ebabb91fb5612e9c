#include "kernels/base/loops.cuh"
#include "kernels/gpu/loss/loss.h"

namespace paddle_ext::gpu {

void Run(const loss::Summary& summary, Stream stream) {
  loss::RunSummary(summary, [&](auto... arguments) { ForEachRow(stream, arguments...); });
}

}  // namespace paddle_ext::gpu
