#pragma once

#include "kernels/comm/communicator.h"
#include "kernels/comm/host/network.h"

namespace paddle_ext::comm {

// A communicator over host memory. It connects on first use, routes each call, and after an error
// refuses all others. `names` are the members' ranks in the job.
std::unique_ptr<Communicator> MakeHostGroup(std::unique_ptr<Network> network,
                                            std::vector<int> names, Settings* settings);

}  // namespace paddle_ext::comm
