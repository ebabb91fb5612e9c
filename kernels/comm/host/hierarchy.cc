#include "kernels/comm/host/hierarchy.h"

#include <algorithm>
#include <vector>

#include "kernels/comm/host/algorithms.h"
#include "kernels/cpu/machine.h"

namespace paddle_ext::comm {
namespace {

void AllReduceWide(const Connections& connections, const Collective& call, const void* input,
                   Span output) {
  Exchange* island = connections.island.get();
  if (island != nullptr) {
    const Reduction partial = call.reduction == Reduction::kMean ? Reduction::kSum : call.reduction;
    TwoShot(island, call, {input, output, partial, 1});
    input = output.data;
  }
  if (connections.leaders) {
    AllReduceOverNetwork(connections.leaders.get(), call,
                         {input, output, call.reduction, connections.topology.ranks});
  }
  if (island != nullptr) Broadcast(island, call, output);
}

// In chunks, so that no rank waits for long without a sign of life, and half types need little
// room for their float32 partial sums.
void AllReduce(const Connections& connections, const Collective& call, Span input, Span output) {
  constexpr int64_t kChunk = int64_t{1} << 20;
  const bool is_half = SizeOf(call.element) == 2;
  const cpu::Loops& loops = cpu::Machine().loops();
  std::vector<float> staging(is_half ? std::min(kChunk, input.size) : 0);
  for (int64_t begin = 0; begin < input.size; begin += kChunk) {
    const int64_t size = std::min(kChunk, input.size - begin);
    if (!is_half) {
      AllReduceWide(connections, call, input.Part(begin, size).data, output.Part(begin, size));
      continue;
    }
    const Span wide{staging.data(), size, Element::kFloat32};
    loops.scale(wide, input.Part(begin, size), 1);
    AllReduceWide(connections, call, wide.data, wide);
    loops.scale(output.Part(begin, size), wide, 1);
  }
}

}  // namespace

void ReduceInStages(const Connections& connections, const Collective& call, const void* input,
                    void* output) {
  const auto whole = [&](const void* data) {
    return Span{const_cast<void*>(data), call.size(), call.element};
  };
  if (call.kind == Kind::kAllReduce) {
    AllReduce(connections, call, whole(input), whole(output));
    return;
  }
  std::vector<char> reduced(call.bytes());
  AllReduce(connections, call, whole(input), whole(reduced.data()));
  CopyOwnPart(call, connections.everyone->rank(), connections.topology.ranks, reduced.data(),
              output);
}

}  // namespace paddle_ext::comm
