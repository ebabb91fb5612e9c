#include "kernels/gpu/comm/peers.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <string>

#include "kernels/gpu/check.h"
#include "kernels/gpu/convert.h"
#include "kernels/gpu/memory.h"

namespace paddle_ext::gpu {
namespace {

// What a rank tells the others before anything is mapped.
struct Offer {
  std::array<char, 128> host;
  cudaIpcMemHandle_t handle;
  cudaError_t status;
  int multiprocessors;
};

// Containers on different machines can have one name, but not one boot.
std::array<char, 128> HostIdentity() {
  std::array<char, 128> identity{};
  std::ifstream("/proc/sys/kernel/random/boot_id").read(identity.data(), 36);
  gethostname(&identity[36], identity.size() - 37);
  return identity;
}

int Multiprocessors() {
  int device = 0;
  int count = 0;
  Check(cudaGetDevice(&device), "find the current device");
  Check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device),
        "count the multiprocessors");
  return count;
}

template <typename T>
std::vector<T> GatherAll(const Peers::Gather& gather, const T& own, size_t ranks) {
  std::vector<T> all(ranks);
  gather(&own, all.data(), sizeof(own));
  return all;
}

std::string ObstacleIn(const std::vector<Offer>& offers, const std::vector<int>& names) {
  for (size_t i = 0; i < offers.size(); ++i) {
    if (offers[i].host != offers[0].host) {
      return Concat("rank ", names[i], " is not on the host of rank ", names[0]);
    }
    if (offers[i].status != cudaSuccess) {
      return Concat("rank ", names[i], " cannot share its GPU's memory (",
                    cudaGetErrorString(offers[i].status), ")");
    }
  }
  return "";
}

}  // namespace

void Peers::Unmap::operator()(void* mapping) const { Dismiss(cudaIpcCloseMemHandle(mapping)); }

Peers::Peers(int rank, const std::vector<int>& names, int64_t outbox_bytes, const Gather& gather,
             Stream stream) {
  const int ranks = static_cast<int>(names.size());
  topology_ = {ranks, ranks, Concat("the kernels take at most ", kMostPeers, " ranks")};
  if (ranks > kMostPeers) return;

  DeviceMemory own = AllocateDevice(int64_t{sizeof(Mailbox)} + comm::kTurns * outbox_bytes);
  // Done before any peer learns of it, as gathering waits for the stream.
  Zero({own.get(), sizeof(Mailbox), Element::kByte}, stream);
  Offer offer{HostIdentity(), {}, cudaSuccess, Multiprocessors()};
  if (ranks > 1) Dismiss(offer.status = cudaIpcGetMemHandle(&offer.handle, own.get()));
  const std::vector<Offer> offers = GatherAll(gather, offer, ranks);
  topology_.obstacle = ObstacleIn(offers, names);
  if (!topology_.obstacle.empty()) return;

  // Peers may read it after this rank's last call, and CUDA forbids freeing what they have mapped.
  // So it lasts as long as the process.
  view_ = {{}, rank, ranks, kMostBlocks, outbox_bytes};
  view_.mailboxes[rank] = reinterpret_cast<Mailbox*>(own.release());
  cudaError_t status = cudaSuccess;
  for (int peer = 0; peer < ranks; ++peer) {
    view_.most_blocks = std::min(view_.most_blocks, offers[peer].multiprocessors);
    if (peer == rank || status != cudaSuccess) continue;
    void* mapping = nullptr;
    status = cudaIpcOpenMemHandle(&mapping, offers[peer].handle, cudaIpcMemLazyEnablePeerAccess);
    Dismiss(status);
    if (status == cudaSuccess) mappings_.emplace_back(mapping);
    view_.mailboxes[peer] = static_cast<Mailbox*>(mapping);
  }
  const std::vector<cudaError_t> statuses = GatherAll(gather, status, ranks);
  for (int peer = 0; peer < ranks; ++peer) {
    if (statuses[peer] == cudaSuccess) continue;
    topology_.obstacle = Concat("rank ", names[peer], " has no access to a peer's GPU (",
                                cudaGetErrorString(statuses[peer]), ")");
    mappings_.clear();
    return;
  }
  topology_.islands = 1;
}

}  // namespace paddle_ext::gpu
