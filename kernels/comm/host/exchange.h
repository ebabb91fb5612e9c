// The rounds of kernels/comm/protocol.h over host memory. The algorithms are written against this,
// so shared memory and the network give the same bits and the same errors.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "kernels/base/errors.h"
#include "kernels/comm/host/network.h"
#include "kernels/comm/host/process.h"
#include "kernels/comm/host/segment.h"
#include "kernels/comm/host/settings.h"

namespace paddle_ext::comm {

// Another rank's reason for giving up, which is passed on as it is.
class PeerFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Exchange {
 public:
  // How much of the outbox to a rank is filled.
  using BytesFor = std::function<int64_t(int rank)>;

  // `names` are the members' ranks in the job, for messages.
  Exchange(int rank, std::vector<int> names, int64_t capacity, const Settings& settings)
      : rank_(rank), names_(std::move(names)), capacity_(capacity), settings_(settings) {}
  virtual ~Exchange() = default;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(names_.size()); }
  // Of one outbox, in bytes. A multiple of 64.
  int64_t capacity() const { return capacity_; }

  // What the next Deliver takes to `rank`. This rank's own is scratch memory.
  virtual char* Outbox(int rank) = 0;
  // What the next Share takes to every peer.
  virtual char* CommonOutbox() { return Outbox(rank_); }
  // What the last round brought from a peer. It may be the same memory as an outbox that goes to
  // that peer next, so read each byte before writing that.
  virtual const char* Inbox(int rank) const = 0;

  // One round. It throws unless all ranks make the same call.
  void Deliver(const Collective& call, const BytesFor& bytes) {
    RunRound(call, bytes, /*shared=*/false);
  }
  // Likewise, but every peer gets the common outbox.
  void Share(const Collective& call, int64_t bytes) {
    RunRound(call, [bytes](int /*rank*/) { return bytes; }, /*shared=*/true);
  }

  // Makes the peers' rounds throw this message. It never waits.
  virtual void Abort(const std::string& message) = 0;

 protected:
  static constexpr size_t kLongestMessage = 1000;

  virtual void RunRound(const Collective& call, const BytesFor& bytes, bool shared) = 0;
  virtual const Collective& CallOf(int peer) const = 0;

  void RequireSameCall(const Collective& call) const {
    if (PeersWhere([&](int peer) { return !(CallOf(peer) == call); }).empty()) return;
    std::vector<Collective> calls(size());
    for (int peer = 0; peer < size(); ++peer) calls[peer] = peer == rank_ ? call : CallOf(peer);
    // Every rank words it alike, so it needs no "rank 0 gave up" in front.
    throw PeerFailure(DescribeMismatch(calls, names_));
  }

  // Throws if a wait for `late` has passed its deadline or was interrupted.
  void RequirePatience(Clock::time_point since, const std::vector<int>& late) const {
    if (settings_.interrupted != nullptr && settings_.interrupted(since)) {
      Fail<std::runtime_error>("interrupted while waiting for ", List(late));
    }
    const double timeout = settings_.timeout_seconds;
    if (std::chrono::duration<double>(Clock::now() - since).count() >= timeout) {
      Fail<std::runtime_error>("timed out after ", timeout, " s waiting for ", List(late),
                               " (collectives.set_timeout changes the limit)");
    }
  }

  [[noreturn]] void FailForGone(const std::vector<int>& gone) const {
    throw PeerFailure(Concat(List(gone), gone.size() > 1 ? " have" : " has", " died or exited"));
  }

  template <typename Predicate>
  std::vector<int> PeersWhere(const Predicate& holds) const {
    std::vector<int> peers;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank_ && holds(peer)) peers.push_back(peer);
    }
    return peers;
  }

 private:
  std::string List(std::vector<int> members) const {
    for (int& member : members) member = names_[member];
    return ListRanks(members);
  }

  int rank_;
  std::vector<int> names_;
  int64_t capacity_;
  const Settings& settings_;
};

// Over the network, among `members`, which are ranks of it and include this one.
std::unique_ptr<Exchange> MakeNetworkExchange(Network* network, uint8_t lane,
                                              const std::vector<int>& members,
                                              std::vector<int> names, const Settings& settings);

// Through shared memory, in a segment of SharedBytes.
std::unique_ptr<Exchange> MakeSharedExchange(int rank, std::vector<int> names,
                                             std::vector<Process> processes,
                                             std::shared_ptr<Segment> segment,
                                             const Settings& settings);
int64_t SharedBytes(int ranks);

}  // namespace paddle_ext::comm
