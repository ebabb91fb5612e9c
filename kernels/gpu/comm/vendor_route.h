// Collectives through the vendor's library, with the CPU's meaning.
//
// The library adds half types in their own precision, lets a number win over a NaN, and has no
// exact mean of integers. For those it only moves bytes, as many as its own ring would, and our
// kernel combines them. It also knows nothing of axes, so parts that are not contiguous are packed
// first.
#pragma once

#include <cstdint>

#include "kernels/comm/collective.h"
#include "kernels/gpu/comm/watchdog.h"

namespace paddle_ext::gpu {

// Device memory, with room for `part_bytes` for each rank in each buffer.
struct Staging {
  char* outgoing;
  char* incoming;
  int64_t part_bytes;  // a multiple of 16
};

void RunThroughVendor(Watchdog* vendor, const Staging& staging, const comm::Collective& call,
                      const void* input, void* output, Stream stream);

}  // namespace paddle_ext::gpu
