// The CUDA back end of optim::Step. Including this needs no CUDA header.
#pragma once

#include <memory>

#include "kernels/gpu/optim/alarm.h"
#include "kernels/gpu/workspace.h"
#include "kernels/optim/step.h"

namespace paddle_ext::gpu {

// A back end for one step of `problem`, which must outlive it. It only queues work on `stream`,
// and so must the step's communicators. It never waits, and has no device memory but `scratch`,
// whose size depends on the layout alone. `alarm` must live until the step has run. Throws, having
// changed nothing, if an earlier step has raised it.
std::unique_ptr<optim::Backend> MakeBackend(const optim::Problem& problem, const Scratch& scratch,
                                            StepAlarm* alarm, Stream stream);

}  // namespace paddle_ext::gpu
