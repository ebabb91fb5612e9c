// Rounds through shared memory.
#pragma once

#include <memory>
#include <vector>

#include "kernels/comm/host/exchange.h"
#include "kernels/comm/host/process.h"
#include "kernels/comm/host/segment.h"

namespace paddle_ext::comm {

// The size of the segment that MakeSharedExchange needs.
int64_t SharedBytes(int ranks);

std::unique_ptr<Exchange> MakeSharedExchange(int rank, std::vector<int> names,
                                             std::vector<Process> processes,
                                             std::shared_ptr<Segment> segment,
                                             const Settings& settings);

}  // namespace paddle_ext::comm
