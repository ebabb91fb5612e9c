#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <vector>

#include "kernels/comm/router.h"
#include "kernels/gpu/comm/mailbox.h"
#include "kernels/gpu/comm/shared_memory.h"
#include "kernels/gpu/stream.h"

namespace paddle_ext::gpu {

// The ranks' mailboxes, mapped on all ranks or on none. A peer's stays valid here after that peer
// has ended, so kernels may read and write it at any time.
struct Peers {
  // Given `bytes` of host memory from each rank, it writes them all to `all`.
  using Gather = std::function<void(const void* own, void* all, int64_t bytes)>;

  // Collective.
  Peers(int rank, const std::vector<int>& names, int64_t outbox_bytes, const Gather& gather,
        Stream stream);

  bool mapped() const { return topology.islands == 1; }

  comm::Topology topology;
  PeerView view{};
  std::list<SharedMemory> memories;
};

}  // namespace paddle_ext::gpu
