// Collectives on the host that run beside the program, each background group's on one thread.
#pragma once

#include <functional>

#include "kernels/comm/communicator.h"

namespace paddle_ext {

// Queues `work` behind the group's earlier work. `key` names it until it has been awaited.
void StartInBackground(int group_id, const void* key, std::function<void(Communicator*)> work);

// Throws what that work threw. Ctrl-C ends the wait, and with it the use of the group.
void AwaitBackground(int group_id, const void* key);

}  // namespace paddle_ext
