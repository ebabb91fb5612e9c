#pragma once

#include "kernels/cpu/formula/kernel.h"
#include "kernels/cpu/machine.h"
#include "kernels/formula/plan.h"

namespace paddle_ext::cpu {

constexpr formula::Tiling kFormulaTiling{/*columns=*/8192, /*tasks=*/64, /*narrow_rows=*/64};

// The result does not depend on the threads.
void RunFormula(const FormulaKernel& kernel, const formula::Call& call,
                int threads = ConfiguredThreads());

}  // namespace paddle_ext::cpu
