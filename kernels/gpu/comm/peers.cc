#include "kernels/gpu/comm/peers.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>
#include <string>

#include "kernels/gpu/convert.h"
#include "kernels/gpu/runtime.h"

namespace paddle_ext::gpu {
namespace {

using BusId = std::array<char, 32>;

// What a rank tells the others before anything is mapped.
struct Offer {
  std::array<char, 128> host;
  BusId gpu;
  DescriptorSocket::Address address;
  bool has_address;
  int multiprocessors;
  bool p2p_disabled;
};

// Why a rank cannot go on, or zeros.
using Excuse = std::array<char, 256>;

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
  }
  return "";
}

// The steps of sharing. One that fails on any rank is an obstacle on all, and no error.
class Attempt {
 public:
  Attempt(const std::vector<int>& names, const Peers::Gather& gather)
      : names_(names), gather_(gather) {}

  template <typename Step>
  void Try(const char* failure, const Step& step) {
    if (excuse_[0] != 0) return;
    try {
      step();
    } catch (const std::runtime_error& error) {
      if (names_.size() == 1) throw;  // with no peer, only the GPU itself can have failed
      Refuse(Concat(failure, " (", error.what(), ")"));
    }
  }

  void Refuse(const std::string& excuse) { excuse.copy(excuse_.data(), excuse_.size() - 1); }

  // Collective, so every rank's steps are done when it returns.
  std::string Obstacle() const {
    const std::vector<Excuse> excuses = GatherAll(gather_, excuse_, names_.size());
    for (size_t i = 0; i < excuses.size(); ++i) {
      if (excuses[i][0] != 0) return Concat("rank ", names_[i], " ", excuses[i].data());
    }
    return "";
  }

 private:
  const std::vector<int>& names_;
  const Peers::Gather& gather_;
  Excuse excuse_{};
};

}  // namespace

Peers::Peers(int rank, const std::vector<int>& names, int64_t outbox_bytes, const Gather& gather,
             Stream stream) {
  const int ranks = static_cast<int>(names.size());
  topology = {ranks, ranks, Concat("the kernels take at most ", kMostPeers, " ranks")};
  if (ranks > kMostPeers) return;

  constexpr const char* kCannotShare = "cannot share its GPU's memory";
  Attempt attempt(names, gather);
  Offer offer{HostIdentity(), OwnBusId(),        {},
              false,          Multiprocessors(), ranks > 1 && IsP2pDisabled()};
  std::unique_ptr<DescriptorSocket> socket;
  attempt.Try(kCannotShare, [&] {
    socket = std::make_unique<DescriptorSocket>();
    offer.address = socket->address();
    offer.has_address = true;
  });
  const std::vector<Offer> offers = GatherAll(gather, offer, ranks);
  topology.obstacle = ObstacleIn(offers, names);
  if (!topology.obstacle.empty()) return;

  const int64_t bytes = int64_t{sizeof(Mailbox)} + comm::kTurns * outbox_bytes;
  PeerView found{{}, rank, ranks, kMostBlocks, outbox_bytes};
  std::list<SharedMemory> opened;
  attempt.Try(kCannotShare, [&] {
    found.mailboxes[rank] = static_cast<Mailbox*>(opened.emplace_back(bytes).Create());
    // Done before any peer maps it, as gathering waits for the stream.
    Zero({found.mailboxes[rank], sizeof(Mailbox), Element::kByte}, stream);
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer == rank || !offers[peer].has_address) continue;
      socket->Send(offers[peer].address, rank, opened.front().Export());
    }
  });
  topology.obstacle = attempt.Obstacle();
  if (!topology.obstacle.empty()) return;

  attempt.Try("has no access to a peer's GPU", [&] {
    const std::map<int, Descriptor> delivered = socket->Collect();
    for (int peer = 0; peer < ranks; ++peer) {
      found.most_blocks = std::min(found.most_blocks, offers[peer].multiprocessors);
      if (peer == rank) continue;
      if (ranks > 2 && !HasNativeAtomicsWith(offers[peer].gpu)) {
        attempt.Refuse(
            "sees no link with native atomics, such as NVLink, to a peer's GPU, which more than 2 "
            "ranks need");
        return;
      }
      if (delivered.count(peer) == 0) Fail<std::runtime_error>("its descriptor did not arrive");
      found.mailboxes[peer] =
          static_cast<Mailbox*>(opened.emplace_back(bytes).Import(delivered.at(peer)));
    }
  });
  topology.obstacle = attempt.Obstacle();
  if (!topology.obstacle.empty()) return;
  topology.islands = 1;
  view = found;
  memories = std::move(opened);
}

}  // namespace paddle_ext::gpu
