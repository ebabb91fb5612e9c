// LayerNorm and RMSNorm. Spans are in device memory. A call only launches kernels on `stream`, and
// its bits depend on neither the schedule nor where the tensors lie.
#pragma once

#include "kernels/gpu/workspace.h"
#include "kernels/norm/problem.h"

namespace paddle_ext::gpu {

void Normalize(const norm::Forward& problem, const Scratch& scratch, Stream stream);
void Normalize(const norm::Backward& problem, const Scratch& scratch, Stream stream);

}  // namespace paddle_ext::gpu
