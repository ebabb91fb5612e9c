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
class Peers {
 public:
  // Given `bytes` of host memory from each rank, it writes them all to `all`.
  using Gather = std::function<void(const void* own, void* all, int64_t bytes)>;

  // Collective.
  Peers(int rank, const std::vector<int>& names, int64_t outbox_bytes, const Gather& gather,
        Stream stream);

  bool mapped() const { return topology_.islands == 1; }
  const comm::Topology& topology() const { return topology_; }
  const PeerView& view() const { return view_; }

 private:
  comm::Topology topology_;
  PeerView view_{};
  std::list<SharedMemory> memories_;
};

}  // namespace paddle_ext::gpu
