#pragma once

#include <memory>

#include "kernels/comm/communicator.h"

namespace paddle_ext {

// The collectives of the Paddle process group whose `id` is given, on host memory.
std::unique_ptr<Communicator> ProcessGroupCommunicator(int group_id);

// Makes a Gloo group that only C++ can reach, unless it exists. Just its members call this.
void CreateProcessGroup(int group_id, int rank, int size);

}  // namespace paddle_ext
