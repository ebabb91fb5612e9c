#include "kernels/comm/router.h"

#include "kernels/base/errors.h"

namespace paddle_ext::comm {
namespace {

// An integer mean is exact, which partial sums of the same type could not be. And each byte of an
// all-to-all has one receiver, so stages would save nothing.
bool SuitsStages(const Collective& call) {
  if (call.reduces()) return call.reduction != Reduction::kMean || !IsInteger(call.element);
  return call.kind != Kind::kAllToAll;
}

void RequirePossible(Route route, const Topology& topology) {
  const bool mixed = 1 < topology.islands && topology.islands < topology.ranks;
  if (route == Route::kHierarchical && !mixed) {
    Fail(
        "the route hierarchical was forced, but it needs several hosts, "
        "and ranks that share memory on one of them");
  }
  if ((route == Route::kOneShot || route == Route::kTwoShot) && topology.islands > 1) {
    Fail("the route ", Name(route), " was forced, but ", topology.obstacle);
  }
}

}  // namespace

// Measured on 2 to 4 ranks (docs/reference/performance.md). What one-shot reads grows with the
// ranks, and shared memory beats TCP at every size.
Thresholds HostThresholds(int ranks) { return {ranks == 2 ? 8 << 10 : (64 << 10) / ranks}; }

Route Router::Choose(const Collective& call, std::optional<Route> forced,
                     std::string* reason) const {
  const auto because = [reason](Route route, const auto&... parts) {
    if (reason != nullptr) *reason = Concat(parts...);
    return route;
  };
  if (forced) RequirePossible(*forced, topology);
  if (forced == Route::kPaddle) return because(*forced, "it was forced");
  if (topology.islands > 1) {
    if (topology.islands == topology.ranks || !SuitsStages(call)) {
      return because(Route::kPaddle, topology.obstacle);
    }
    return because(Route::kHierarchical, topology.obstacle, ", so those that share memory ",
                   call.reduces() ? "reduce first" : "receive one copy between them");
  }
  if (call.kind != Kind::kAllReduce) {
    return because(Route::kOneShot, "the ranks share memory, and ", Name(call.kind),
                   " needs only one exchange");
  }
  if (forced) return because(*forced, "it was forced");
  const auto by_size = [&](Route route, const char* relation, int64_t limit) {
    return because(route, "the ", topology.ranks, " ranks share memory, and ", call.bytes(),
                   " bytes is ", relation, " ", limit);
  };
  if (call.bytes() <= thresholds.one_shot)
    return by_size(Route::kOneShot, "at most", thresholds.one_shot);
  if (call.bytes() <= thresholds.two_shot)
    return by_size(Route::kTwoShot, "more than", thresholds.one_shot);
  return by_size(Route::kPaddle, "more than", thresholds.two_shot);
}

}  // namespace paddle_ext::comm
