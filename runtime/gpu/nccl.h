#pragma once

#include <memory>

#include "kernels/gpu/comm/vendor.h"

namespace paddle_ext {

// On the communicator that paddle_ext/_groups.py has had Paddle make for the group.
std::unique_ptr<gpu::Vendor> MakeNccl(int group_id);

}  // namespace paddle_ext
