// The CUDA back end of optim::Step. Including this needs no CUDA header.
#pragma once

#include <cstdint>
#include <memory>

#include "kernels/gpu/optim/alarm.h"
#include "kernels/gpu/stream.h"
#include "kernels/optim/step.h"

namespace paddle_ext::gpu {

// Depends on the layout, but not on the options or on which gradients exist.
int64_t WorkspaceBytes(const optim::Problem& problem);

// A back end for one step of `problem`, which must outlive it. It only queues work on `stream`,
// and so must the step's communicators. It allocates no device memory and never waits.
//
// `workspace` is device memory aligned to 16 bytes. It need hold nothing, and is free again for
// whatever is queued on `stream` after the step. `alarm` must live until the step has run. Throws,
// having changed nothing, if an earlier step has raised it.
std::unique_ptr<optim::Backend> MakeBackend(const optim::Problem& problem, Span workspace,
                                            StepAlarm* alarm, Stream stream);

}  // namespace paddle_ext::gpu
