// Our collectives for Paddle's process groups, which ops name by their `id`.
#pragma once

#include <optional>
#include <vector>

#include "kernels/comm/callers.h"
#include "kernels/comm/host/group.h"

namespace paddle_ext {

constexpr int kAllRanks = 0;  // the id of Paddle's default group

// Unless it exists, makes a group of those ranks of Paddle's group `parent_id` that are `members`.
// `names` are their ranks in the job, for messages. Nothing is communicated.
void DefineGroup(int group_id, int parent_id, std::vector<int> members, std::vector<int> names);

// Makes a second group of the members of `model_id`, on the host, for a thread that works beside
// the program. It keeps the route that is forced now, no signal ends its waits, and it has a
// timeout of its own.
void DefineBackgroundGroup(int group_id, int model_id);
// It also applies to a wait that has begun. No value stands for the process's timeout.
void SetBackgroundTimeout(int group_id, std::optional<double> seconds);

// Of a group that was defined.
std::vector<int> GroupNames(int group_id);

// On host memory. It lives as long as the process.
Communicator* GroupCommunicator(int group_id);

comm::Settings& CollectiveSettings();

// Says on whose behalf a kernel runs. `identify` is asked once for each thread. Until it is set,
// every thread counts as the main one.
void IdentifyCallersWith(comm::Caller (*identify)());
// From now on, an executor's threads count as the one that runs the program.
void FollowCallersIntoExecutors();

comm::Caller CurrentCaller();
// Whether this thread's next collectives are the optimizer's. Returns the setting before.
bool CallForOptimizer(bool for_optimizer);

}  // namespace paddle_ext
