#include "kernels/gpu/comm/peers.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <string>

#include "kernels/gpu/check.h"
#include "kernels/gpu/convert.h"
#include "kernels/gpu/current_device.h"
#include "kernels/gpu/memory.h"

namespace paddle_ext::gpu {
namespace {

using BusId = std::array<char, 32>;

// What a rank tells the others before anything is mapped.
struct Offer {
  std::array<char, 128> host;
  BusId gpu;
  cudaIpcMemHandle_t handle;
  cudaError_t status;
  int multiprocessors;
  bool p2p_disabled;
};

// And afterwards.
struct Access {
  cudaError_t status;
  bool has_atomics;
};

// Containers on different machines can have one name, but not one boot.
std::array<char, 128> HostIdentity() {
  std::array<char, 128> identity{};
  std::ifstream("/proc/sys/kernel/random/boot_id").read(identity.data(), 36);
  gethostname(&identity[36], identity.size() - 37);
  return identity;
}

// Processes may number the GPUs differently.
BusId OwnBusId() {
  BusId id{};
  Check(cudaDeviceGetPCIBusId(id.data(), sizeof(id), CurrentDevice()), "identify the GPU");
  return id;
}

// Where ACS or the IOMMU drops a peer's writes, mapping still succeeds. Users of such hosts have
// had to tell NCCL.
bool IsP2pDisabled() {
  const char* value = std::getenv("NCCL_P2P_DISABLE");
  return value != nullptr && std::strtol(value, nullptr, 0) != 0;
}

// The kernels need none, but they tell NVLink from PCIe. False for a GPU that this process cannot
// see.
bool HasNativeAtomicsWith(const BusId& gpu) {
  int peer = 0;
  const cudaError_t status = cudaDeviceGetByPCIBusId(&peer, gpu.data());
  Dismiss(status);
  if (status != cudaSuccess) return false;
  const int own = CurrentDevice();
  if (peer == own) return true;
  int supported = 0;
  Dismiss(cudaDeviceGetP2PAttribute(&supported, cudaDevP2PAttrNativeAtomicSupported, own, peer));
  return supported != 0;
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
    if (offers[i].p2p_disabled) return Concat("rank ", names[i], " has set NCCL_P2P_DISABLE");
    if (offers[i].status != cudaSuccess) {
      return Concat("rank ", names[i], " cannot share its GPU's memory (",
                    cudaGetErrorString(offers[i].status), ")");
    }
  }
  return "";
}

std::string ObstacleIn(const std::vector<Access>& accesses, const std::vector<int>& names) {
  for (size_t i = 0; i < accesses.size(); ++i) {
    if (accesses[i].status != cudaSuccess) {
      return Concat("rank ", names[i], " has no access to a peer's GPU (",
                    cudaGetErrorString(accesses[i].status), ")");
    }
    if (!accesses[i].has_atomics) {
      return Concat("rank ", names[i], " sees no link with native atomics, such as NVLink, to a ",
                    "peer's GPU, which more than 2 ranks need");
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
  Offer offer{HostIdentity(), OwnBusId(),        {},
              cudaSuccess,    Multiprocessors(), ranks > 1 && IsP2pDisabled()};
  if (ranks > 1) Dismiss(offer.status = cudaIpcGetMemHandle(&offer.handle, own.get()));
  const std::vector<Offer> offers = GatherAll(gather, offer, ranks);
  topology_.obstacle = ObstacleIn(offers, names);
  if (!topology_.obstacle.empty()) return;

  // Peers may read it after this rank's last call, and CUDA forbids freeing what they have mapped.
  // So it lasts as long as the process.
  view_ = {{}, rank, ranks, kMostBlocks, outbox_bytes};
  view_.mailboxes[rank] = reinterpret_cast<Mailbox*>(own.release());
  cudaError_t status = cudaSuccess;
  bool has_atomics = true;
  for (int peer = 0; peer < ranks; ++peer) {
    view_.most_blocks = std::min(view_.most_blocks, offers[peer].multiprocessors);
    if (peer == rank || status != cudaSuccess) continue;
    if (ranks > 2 && !HasNativeAtomicsWith(offers[peer].gpu)) has_atomics = false;
    void* mapping = nullptr;
    status = cudaIpcOpenMemHandle(&mapping, offers[peer].handle, cudaIpcMemLazyEnablePeerAccess);
    Dismiss(status);
    if (status == cudaSuccess) mappings_.emplace_back(mapping);
    view_.mailboxes[peer] = static_cast<Mailbox*>(mapping);
  }
  topology_.obstacle = ObstacleIn(GatherAll(gather, Access{status, has_atomics}, ranks), names);
  if (!topology_.obstacle.empty()) {
    mappings_.clear();
    return;
  }
  topology_.islands = 1;
}

}  // namespace paddle_ext::gpu
