// A communicator over host memory. It routes each call, and after an error refuses all others.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/comm/communicator.h"
#include "kernels/comm/exclusive_use.h"
#include "kernels/comm/host/connections.h"

namespace paddle_ext::comm {

class HostGroup final : public Communicator {
 public:
  // `names` are the members' ranks in the job. It connects on first use.
  HostGroup(std::unique_ptr<Network> network, std::vector<int> names, Settings* settings);

  int rank() const override { return network_->rank(); }
  int size() const override { return network_->size(); }

  void Run(const Collective& call, const void* input, void* output) override;
  // The route that `call` would take. Collective only if the group has not connected yet.
  Route Explain(const Collective& call, std::string* reason);

 private:
  void Connect();
  template <typename Body>
  void Communicate(const Body& body);
  void Dispatch(const Collective& call, const void* input, void* output);
  void GiveUp(const std::string& message);

  std::unique_ptr<Network> network_;
  std::vector<int> names_;
  Settings* settings_;
  Connections connections_;
  Router router_;

  ExclusiveUse::User user_{std::thread::id()};
  std::string failure_;
};

}  // namespace paddle_ext::comm
