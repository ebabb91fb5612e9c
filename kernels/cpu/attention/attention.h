// Attention in tiles. The results do not depend on the number of threads.
#pragma once

#include "kernels/attention/problem.h"
#include "kernels/cpu/machine.h"

namespace paddle_ext::cpu {

// Both need at least one query and one key, and no other size may be 0.
void Attend(const attention::Forward& problem, Machine machine = {});
void Attend(const attention::Backward& problem, Machine machine = {});

}  // namespace paddle_ext::cpu
