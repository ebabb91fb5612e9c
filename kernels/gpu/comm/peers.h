#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "kernels/comm/router.h"
#include "kernels/gpu/comm/mailbox.h"
#include "kernels/gpu/stream.h"

namespace paddle_ext::gpu {

// The ranks' mailboxes, mapped through CUDA IPC: on all ranks, or on none.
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
  struct Unmap {
    void operator()(void* mapping) const;
  };

  comm::Topology topology_;
  PeerView view_{};
  std::vector<std::unique_ptr<void, Unmap>> mappings_;
};

}  // namespace paddle_ext::gpu
