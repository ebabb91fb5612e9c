#pragma once

#include <memory>

#include "kernels/comm/communicator.h"

namespace paddle_ext {

// The collectives of the Paddle process group whose `id` is given, on host memory.
std::unique_ptr<Communicator> ProcessGroupCommunicator(int group_id);

}  // namespace paddle_ext
