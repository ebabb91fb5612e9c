// LayerNorm and RMSNorm. Their bits depend on neither the vector level nor the number of threads.
#pragma once

#include "kernels/cpu/machine.h"
#include "kernels/norm/problem.h"

namespace paddle_ext::cpu {

void Normalize(const norm::Forward& problem, Machine machine = {});
void Normalize(const norm::Backward& problem, Machine machine = {});

}  // namespace paddle_ext::cpu
