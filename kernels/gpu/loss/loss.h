// The steps of kernels/loss/steps.h, on device memory. Each call is one launch on `stream`.
#pragma once

#include "kernels/gpu/stream.h"
#include "kernels/loss/steps.h"
#include "kernels/loss/summary.h"

namespace paddle_ext::gpu {

void Run(const loss::Softmax& softmax, Stream stream);
void Run(const loss::RowMove& move, Stream stream);
void Run(const loss::Scaling& scaling, Stream stream);
void Run(const loss::Summary& summary, Stream stream);

}  // namespace paddle_ext::gpu
