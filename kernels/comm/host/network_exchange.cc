// Rounds over a network, as one message to every peer.
#include <algorithm>
#include <cstdlib>
#include <new>

#include "kernels/comm/host/exchange.h"

namespace paddle_ext::comm {
namespace {

// In front of every message. After a failure's, the payload is its text.
struct alignas(64) Header {
  Collective call;
  bool failed = false;
};

int64_t CapacityFor(size_t ranks) {
  return std::clamp<int64_t>((4 << 20) / static_cast<int64_t>(ranks), 16 << 10, 1 << 20) / 64 * 64;
}

int IndexOf(const std::vector<int>& members, int rank) {
  return static_cast<int>(std::find(members.begin(), members.end(), rank) - members.begin());
}

class NetworkExchange final : public Exchange {
 public:
  NetworkExchange(Network* network, uint8_t lane, const std::vector<int>& members,
                  std::vector<int> names, const Settings& settings)
      : Exchange(IndexOf(members, network->rank()), std::move(names), CapacityFor(members.size()),
                 settings),
        stride_(int64_t{sizeof(Header)} + capacity()),
        // Not zeroed, so a group that shares memory never touches most of it.
        memory_(static_cast<char*>(std::aligned_alloc(64, stride_ * (2 * size() + 1))), std::free),
        peers_(PeersWhere([](int /*peer*/) { return true; })),
        channels_(size()) {
    if (!memory_) throw std::bad_alloc();
    for (const int peer : peers_) {
      channels_[peer] = network->Open(members[peer], lane, {Outgoing(0), stride_ * (size() + 1)},
                                      {Incoming(peer), stride_});
    }
  }

  char* Outbox(int to) override { return Outgoing(to) + sizeof(Header); }
  const char* Inbox(int from) const override { return Incoming(from) + sizeof(Header); }

  // From a place of its own, since the outboxes may still be on their way.
  void Abort(const std::string& message) override {
    new (Outgoing(size())) Header{{}, /*failed=*/true};
    char* text = Outgoing(size()) + sizeof(Header);
    const size_t length = message.copy(text, kLongestMessage);
    text[length] = '\0';
    for (const int peer : peers_) Send(peer, size(), static_cast<int64_t>(length + 1));
  }

 protected:
  void RunRound(const Collective& call, const BytesFor& bytes, bool shared) override {
    for (const int peer : peers_) channels_[peer]->Receive();
    for (int to = 0; to < size(); ++to) new (Outgoing(to)) Header{call};
    for (const int peer : peers_) Send(peer, shared ? rank() : peer, bytes(peer));

    const Clock::time_point since = Clock::now();
    for (const int peer : peers_) {
      while (!channels_[peer]->AwaitReceived()) RequireHope(since, peer);
      if (HeaderOf(peer).failed) throw PeerFailure(Inbox(peer));
    }
    for (const int peer : peers_) {
      while (!channels_[peer]->AwaitSent()) RequireHope(since, peer);
    }
    RequireSameCall(call);
  }

  const Collective& CallOf(int peer) const override { return HeaderOf(peer).call; }

 private:
  void RequireHope(Clock::time_point since, int awaited) const {
    const std::vector<int> gone = PeersWhere([&](int peer) { return channels_[peer]->IsLost(); });
    if (!gone.empty()) FailForGone(gone);
    RequirePatience(since, {awaited});
  }

  void Send(int peer, int place, int64_t bytes) {
    channels_[peer]->Send(place * stride_, int64_t{sizeof(Header)} + bytes);
  }

  char* Outgoing(int place) const { return memory_.get() + place * stride_; }
  char* Incoming(int from) const { return Outgoing(size() + 1 + from); }
  const Header& HeaderOf(int peer) const { return *reinterpret_cast<Header*>(Incoming(peer)); }

  int64_t stride_;
  std::unique_ptr<char, decltype(&std::free)> memory_;
  std::vector<int> peers_;
  std::vector<std::unique_ptr<Channel>> channels_;
};

}  // namespace

std::unique_ptr<Exchange> MakeNetworkExchange(Network* network, uint8_t lane,
                                              const std::vector<int>& members,
                                              std::vector<int> names, const Settings& settings) {
  return std::make_unique<NetworkExchange>(network, lane, members, std::move(names), settings);
}

}  // namespace paddle_ext::comm
