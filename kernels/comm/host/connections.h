// Finds out which ranks of a group really share memory, and gives each set of them an exchange.
#pragma once

#include <memory>
#include <vector>

#include "kernels/comm/host/exchange.h"
#include "kernels/comm/router.h"

namespace paddle_ext::comm {

struct Connections {
  std::unique_ptr<Exchange> everyone;     // over the network
  std::unique_ptr<Exchange> island;       // through shared memory; null for a rank alone
  std::unique_ptr<Exchange> leaders;      // on each island's first rank, when the route needs them
  std::vector<std::vector<int>> islands;  // the ranks of each, in the order of `leaders`
  Topology topology;

  // Collective. If it throws, what has been opened stays, so that peers can be told.
  void Open(Network* network, const std::vector<int>& names, Settings* settings);
};

}  // namespace paddle_ext::comm
