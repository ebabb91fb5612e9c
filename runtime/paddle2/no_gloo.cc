// Paddle 2 ships no headers for its process groups.
#include "kernels/base/errors.h"
#include "runtime/distributed/gloo_network.h"

namespace paddle_ext {
namespace {

[[noreturn]] void Refuse() {
  Fail<std::runtime_error>(
      "several ranks with tensors on the CPU need Paddle 3, and this is Paddle 2. Install "
      "paddlepaddle 3.3.1, or paddlepaddle-gpu 3.x from Paddle's own package index");
}

}  // namespace

bool HasProcessGroups() { return false; }

int SizeOfGlooGroup(int /*group_id*/) { Refuse(); }

std::unique_ptr<comm::Network> MakeGlooNetwork(int /*group_id*/,
                                               const std::vector<int>& /*members*/, int /*tag*/) {
  Refuse();
}

}  // namespace paddle_ext
