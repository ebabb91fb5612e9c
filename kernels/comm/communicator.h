#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "kernels/base/span.h"
#include "kernels/comm/exclusive_use.h"

namespace paddle_ext {

// The collectives of one group of ranks. Every rank must make the same calls in the same order.
// Half types are added in float32 and rounded once, and all ranks receive identical bits.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Both tensors are contiguous, and do not overlap except as in the four functions below.
  virtual void Run(const comm::Collective& call, const void* input, void* output) = 0;
  // The route that `call` would take. Collective only if the group has not connected yet.
  virtual comm::Route Explain(const comm::Collective& call, std::string* reason) = 0;

  // These four are the optimizer's, and never pair with a call of the program's own.
  void AllReduce(Span buffer, Reduction reduction) {
    RunForOptimizer(comm::Collective::Of(comm::Kind::kAllReduce, buffer, reduction), buffer.data,
                    buffer.data);
  }
  // Only `owner` gets the result. The other ranks' buffers are left with values of no meaning.
  void Reduce(Span buffer, Reduction reduction, int owner) {
    auto call = comm::Collective::Of(comm::Kind::kReduce, buffer, reduction);
    call.owner = static_cast<uint16_t>(owner);
    if (call.owner != owner || owner >= size()) Fail("cannot reduce to rank ", owner);
    RunForOptimizer(call, buffer.data, buffer.data);
  }
  // `buffer` is size() equal parts, of which rank r supplies part r.
  void AllGather(Span buffer) {
    const Span own = buffer.Part(rank() * (buffer.size / size()), buffer.size / size());
    RunForOptimizer(comm::Collective::Of(comm::Kind::kAllGather, own), own.data, buffer.data);
  }
  // From the first rank.
  void Broadcast(Span buffer) {
    RunForOptimizer(comm::Collective::Of(comm::Kind::kBroadcast, buffer), buffer.data, buffer.data);
  }

  // Counts from 1 to 255 and again, alike on all ranks. Autograd's order follows each rank's own
  // graph, so a gradient shows its forward call's mark, lest it meet another call of equal shape.
  int NextMark() { return static_cast<int>(marks_++ % 255) + 1; }

  // Before its first call.
  void ReserveForMainThread() { callers_.ReserveForMainThread(); }

 protected:
  // `names` are the members' ranks in the job.
  Communicator(std::vector<int> names, comm::Settings* settings)
      : names_(std::move(names)), settings_(settings), use_(*settings) {}

  void RequireNoFailure() const {
    if (failure_.empty()) return;
    Fail<std::runtime_error>("the group cannot be used after an earlier error: ", failure_);
  }

  std::vector<int> names_;
  comm::Settings* settings_;
  comm::ExclusiveUse use_;  // guards the two below
  comm::Callers callers_;
  std::string failure_;

 private:
  void RunForOptimizer(comm::Collective call, const void* input, void* output) {
    call.purpose = comm::Purpose::kOptimizer;
    Run(call, input, output);
  }

  std::atomic<uint64_t> marks_{0};
};

}  // namespace paddle_ext
