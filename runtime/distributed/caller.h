// The thread on whose behalf a kernel runs.
#pragma once

#include "kernels/comm/callers.h"

namespace paddle_ext {

// `identify` is asked once for each thread. Until it is set, every thread counts as the main one.
void IdentifyCallersWith(comm::Caller (*identify)());
// From now on, an executor's threads count as the one that runs the program.
void FollowCallersIntoExecutors();

comm::Caller CurrentCaller();
// Whether this thread's next collectives are the optimizer's. Returns the setting before.
bool CallForOptimizer(bool for_optimizer);

}  // namespace paddle_ext
