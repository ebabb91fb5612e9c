#pragma once

#include <memory>
#include <vector>

#include "kernels/comm/host/network.h"

namespace paddle_ext {

bool HasProcessGroups();

// Throws unless Paddle has that group, and it uses Gloo.
int SizeOfGlooGroup(int group_id);

// Messages over the connections of one of Paddle's Gloo groups, among those of its ranks that are
// `members`. Networks with different tags do not mix, with each other or with Paddle's collectives.
std::unique_ptr<comm::Network> MakeGlooNetwork(int group_id, const std::vector<int>& members,
                                               int tag);

}  // namespace paddle_ext
