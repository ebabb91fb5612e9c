// Our collectives for Paddle's process groups, which ops name by their `id`.
#pragma once

#include <vector>

#include "kernels/comm/host/group.h"

namespace paddle_ext {

constexpr int kAllRanks = 0;  // the id of Paddle's default group

// Unless it exists, makes a group of those ranks of Paddle's group `parent_id` that are `members`.
// `names` are their ranks in the job, for messages. Nothing is communicated.
void DefineGroup(int group_id, int parent_id, std::vector<int> members, std::vector<int> names);

// Of a group that was defined.
std::vector<int> GroupNames(int group_id);

// On host memory. It lives as long as the process.
Communicator* GroupCommunicator(int group_id);

comm::Settings& CollectiveSettings();

}  // namespace paddle_ext
