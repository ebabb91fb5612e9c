#pragma once

#include "kernels/comm/host/connections.h"

namespace paddle_ext::comm {

// Any collective but an all-to-all, across hosts. Each island reduces or gathers, their first ranks
// do so over the network, and each tells its island. So a host sends what one rank would.
void RunInStages(const Connections& connections, const Collective& call, const void* input,
                 void* output);

}  // namespace paddle_ext::comm
