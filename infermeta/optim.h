#pragma once

#include <vector>

#include "kernels/optim/layout.h"
#include "runtime/op/meta.h"

namespace ext_ops {

// The layout for the arguments of distributed_fused_lamb_init.
paddle_ext::optim::Layout PlanFlatLayout(const std::vector<phi::MetaTensor>& params,
                                         const std::vector<int>& apply_weight_decay, int alignment,
                                         int rank, int nranks);

}  // namespace ext_ops
