// LayerNorm and RMSNorm. Spans are in device memory. A call only launches kernels on `stream`, and
// its bits depend on neither the schedule nor where the tensors lie.
#pragma once

#include <cstdint>

#include "kernels/gpu/stream.h"
#include "kernels/norm/problem.h"

namespace paddle_ext::gpu {

int64_t WorkspaceBytes(const norm::Forward& problem);
int64_t WorkspaceBytes(const norm::Backward& problem);

// `workspace` is scratch memory.
void Normalize(const norm::Forward& problem, Span workspace, Stream stream);
void Normalize(const norm::Backward& problem, Span workspace, Stream stream);

}  // namespace paddle_ext::gpu
