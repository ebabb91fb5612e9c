// Picks a collective's route, on any device. It reads only what all ranks of a group have agreed
// on, so they all pick alike.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "kernels/comm/collective.h"

namespace paddle_ext::comm {

// Ranks that share buffers form an island. One that shares with nobody is an island too.
struct Topology {
  int ranks = 1;
  int islands = 1;
  std::string obstacle;  // why there is more than one island
};

// The largest all-reduce, in bytes, that takes each route.
struct Thresholds {
  int64_t one_shot = 0;
  int64_t two_shot = std::numeric_limits<int64_t>::max();
};

Thresholds HostThresholds(int ranks);

struct Router {
  Topology topology;
  Thresholds thresholds;

  // Throws if the forced route is impossible. Says why it chose so if `reason` is given.
  Route Choose(const Collective& call, std::optional<Route> forced,
               std::string* reason = nullptr) const;
};

}  // namespace paddle_ext::comm
