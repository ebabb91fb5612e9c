// Rounds over a network, as one message to every peer.
#pragma once

#include <memory>
#include <vector>

#include "kernels/comm/host/exchange.h"
#include "kernels/comm/host/network.h"

namespace paddle_ext::comm {

// Among `members`, which are ranks of the network and include this one.
std::unique_ptr<Exchange> MakeNetworkExchange(Network* network, uint8_t lane,
                                              const std::vector<int>& members,
                                              std::vector<int> names, const Settings& settings);

}  // namespace paddle_ext::comm
