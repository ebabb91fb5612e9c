#pragma once

#include "kernels/formula/plan.h"
#include "kernels/gpu/workspace.h"

namespace paddle_ext::gpu {

// Queues a plan's tasks. It is LaunchFormula of row.cuh, in the library that has the formula.
using FormulaLauncher = void (*)(const formula::Plan& plan, int device, Stream stream);

// One launch, and a small one more for each gradient that is summed over a broadcast axis. The bits
// depend on neither the GPU's size nor its schedule.
void RunFormula(FormulaLauncher launch, const formula::Call& call, const Scratch& scratch,
                Stream stream);

}  // namespace paddle_ext::gpu
