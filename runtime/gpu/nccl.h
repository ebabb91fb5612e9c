// Communicators of our own, in the NCCL that Paddle has loaded.
#pragma once

#include <memory>
#include <string>

#include "kernels/gpu/comm/vendor.h"

namespace paddle_ext {

// paddle_ext/_groups.py has one member make an id, and every member define the group with it.
std::string MakeNcclId();
void DefineNccl(int group_id, const std::string& id, int rank, int size);

// Once for each group.
std::unique_ptr<gpu::Vendor> TakeNccl(int group_id);

}  // namespace paddle_ext
