#pragma once

#include <memory>

#include "kernels/cpu/machine.h"
#include "kernels/optim/step.h"

namespace paddle_ext::cpu {

// A back end for one step of `problem`, which must outlive it. Throws, having changed nothing, if
// the learning rate or the loss scale is unusable. Results do not depend on `machine`.
std::unique_ptr<optim::Backend> MakeBackend(const optim::Problem& problem, Machine machine = {});

}  // namespace paddle_ext::cpu
