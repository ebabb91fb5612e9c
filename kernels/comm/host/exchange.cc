#include "kernels/comm/host/exchange.h"

#include "kernels/base/errors.h"

namespace paddle_ext::comm {

void Exchange::RequireSameCall(const Collective& call) const {
  if (PeersWhere([&](int peer) { return !(CallOf(peer) == call); }).empty()) return;
  std::vector<Collective> calls(size());
  for (int peer = 0; peer < size(); ++peer) calls[peer] = peer == rank_ ? call : CallOf(peer);
  // Every rank words it alike, so it needs no "rank 0 gave up" in front.
  throw PeerFailure(DescribeMismatch(calls, names_));
}

void Exchange::RequirePatience(Clock::time_point since, const std::vector<int>& late) const {
  if (settings_.interrupted != nullptr && settings_.interrupted(since)) {
    Fail<std::runtime_error>("interrupted while waiting for ", List(late));
  }
  const double timeout = settings_.timeout_seconds;
  if (std::chrono::duration<double>(Clock::now() - since).count() >= timeout) {
    Fail<std::runtime_error>("timed out after ", timeout, " s waiting for ", List(late),
                             " (collectives.set_timeout changes the limit)");
  }
}

void Exchange::FailForGone(const std::vector<int>& gone) const {
  throw PeerFailure(Concat(List(gone), gone.size() > 1 ? " have" : " has", " died or exited"));
}

std::string Exchange::List(std::vector<int> members) const {
  for (int& member : members) member = names_[member];
  return ListRanks(members);
}

}  // namespace paddle_ext::comm
