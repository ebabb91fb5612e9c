#include "kernels/comm/host/group.h"

#include "kernels/base/errors.h"
#include "kernels/comm/host/algorithms.h"
#include "kernels/cpu/denormals.h"

namespace paddle_ext::comm {
namespace {

class HostGroup final : public Communicator {
 public:
  HostGroup(std::unique_ptr<Network> network, std::vector<int> names, Settings* settings)
      : Communicator(std::move(names), settings), network_(std::move(network)) {}

  int rank() const override { return network_->rank(); }
  int size() const override { return network_->size(); }

  void Run(const Collective& call, const void* input, void* output) override {
    const std::scoped_lock lock(use_);
    Collective routed = callers_.Sign(call, settings_->caller());
    Connect();
    routed.route = router_.Choose(call, settings_->forced_route);
    // Paddle's executors flush denormals on their threads, and other callers do not.
    const cpu::DenormalMode keep(cpu::Denormals::kKeep);
    Communicate([&] { Dispatch(routed, input, output); });
  }

  Route Explain(const Collective& call, std::string* reason) override {
    const std::scoped_lock lock(use_);
    Connect();
    return router_.Choose(call, settings_->forced_route, reason);
  }

 private:
  void Connect() {
    RequireNoFailure();
    if (connections_.everyone) return;
    Communicate([&] { connections_.Open(network_.get(), names_, settings_); });
    router_ = {connections_.topology, HostThresholds(size())};
  }

  template <typename Body>
  void Communicate(const Body& body) {
    try {
      body();
    } catch (const PeerFailure& error) {
      GiveUp(error.what());
      throw;
    } catch (const std::exception& error) {
      GiveUp(Concat("rank ", names_[rank()], " gave up: ", error.what()));
      throw;
    }
  }

  void GiveUp(const std::string& message) {
    failure_ = message;
    for (const auto* exchange :
         {&connections_.island, &connections_.leaders, &connections_.everyone}) {
      if (*exchange) (*exchange)->Abort(message);
    }
  }

  void Dispatch(const Collective& call, const void* input, void* output) {
    // Every call starts on the same exchange, so that ranks meet even if their routes differ.
    Exchange* meeting =
        (router_.topology.islands == 1 ? connections_.island : connections_.everyone).get();
    if (call.route == Route::kHierarchical) {
      meeting->Share(call, 0);
      RunInStages(connections_, call, input, output);
      return;
    }
    Exchange* exchange = call.route == Route::kPaddle ? connections_.everyone.get() : meeting;
    if (exchange != meeting) meeting->Share(call, 0);

    const Span whole{output, call.size(), call.element};
    switch (call.kind) {
      case Kind::kAllReduce: {
        const auto algorithm = call.route == Route::kOneShot   ? OneShot
                               : call.route == Route::kTwoShot ? TwoShot
                                                               : AllReduceOverNetwork;
        algorithm(exchange, call, {input, whole, call.reduction, size()});
        break;
      }
      case Kind::kReduceScatter:
        ReduceScatter(exchange, call, input, output);
        break;
      case Kind::kReduce: {
        const auto algorithm = call.route == Route::kPaddle ? ReduceOverNetwork : ReduceTo;
        algorithm(exchange, call, whole, call.owner, size());
        break;
      }
      case Kind::kAllGather:
        comm::AllGather(exchange, call, input, output);
        break;
      case Kind::kAllToAll:
        AllToAll(exchange, call, input, output);
        break;
      case Kind::kBroadcast:
        comm::Broadcast(exchange, call, whole);
        break;
    }
  }

  std::unique_ptr<Network> network_;
  Connections connections_;
  Router router_;
};

}  // namespace

std::unique_ptr<Communicator> MakeHostGroup(std::unique_ptr<Network> network,
                                            std::vector<int> names, Settings* settings) {
  return std::make_unique<HostGroup>(std::move(network), std::move(names), settings);
}

}  // namespace paddle_ext::comm
