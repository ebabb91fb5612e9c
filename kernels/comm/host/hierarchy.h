#pragma once

#include "kernels/comm/host/connections.h"

namespace paddle_ext::comm {

// An all-reduce or a reduce-scatter across hosts. Each island reduces, their first ranks reduce
// over the network, and each tells its island. So a host sends what one rank would.
void ReduceInStages(const Connections& connections, const Collective& call, const void* input,
                    void* output);

}  // namespace paddle_ext::comm
