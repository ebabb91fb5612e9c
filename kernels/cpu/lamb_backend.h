#pragma once

#include <memory>

#include "kernels/cpu/machine.h"
#include "kernels/lamb/step.h"

namespace paddle_ext::cpu {

// A back end for one step of `problem`, which must outlive it. Throws, having changed nothing, if
// the learning rate or the loss scale is unusable. Results do not depend on `machine`.
std::unique_ptr<lamb::Backend> MakeLambBackend(const lamb::Problem& problem, Machine machine = {});

}  // namespace paddle_ext::cpu
