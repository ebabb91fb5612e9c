#include "unittests/simt/hosts.h"

namespace simt {

void Hosts::RemoveRanks() {
  while (hosts_.size() > 1) hosts_.pop_back();
  blocker_ = nullptr;
}

Host* Hosts::ChooseReady(std::mt19937* random) {
  Host* chosen = nullptr;
  unsigned seen = 0;
  for (Host& host : hosts_) {
    if (host.ready && host.ready() && (*random)() % ++seen == 0) chosen = &host;
  }
  return chosen;
}

void Hosts::GiveTurn(Host* next) {
  current_ = next;
  next->turn.notify_one();
}

void Hosts::Yield(Host* next, Lock* lock) {
  Host* self = current_;
  if (next == self) return;
  GiveTurn(next);
  blocker_([&] { AwaitTurn(self, lock); });
}

void Hosts::AwaitTurn(Host* host, Lock* lock) {
  host->turn.wait(*lock, [&] { return current_ == host; });
}

}  // namespace simt
