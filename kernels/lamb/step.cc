#include "kernels/lamb/step.h"

namespace paddle_ext::lamb {
namespace {

void AllReduce(Communicator* communicator, Span buffer, Reduction reduction) {
  if (communicator != nullptr && buffer.size > 0) communicator->AllReduce(buffer, reduction);
}

// Leaves means in place of the gradients. Unlike sums, these add up over ranks to what the
// gradients did, so gradients that the user keeps adding to after a step stay right.
void Reduce(Span grads, Range shard, const Topology& topology) {
  if (topology.replicas == nullptr) {
    AllReduce(topology.world, grads, Reduction::kMean);
  } else {
    AllReduce(topology.shards, grads, Reduction::kMean);
    AllReduce(topology.replicas, grads.Part(shard.begin, shard.size()), Reduction::kMean);
  }
}

}  // namespace

void Step(const Problem& problem, Backend* backend, const Topology& topology) {
  *problem.stop_update = false;
  if (problem.accumulating()) {
    const int steps = problem.options.accumulation_steps;
    backend->Accumulate(/*replace=*/*problem.calls % steps == 0);
    *problem.stop_update = ++*problem.calls % steps != 0;
    if (*problem.stop_update) return;
  }
  if (topology.world != nullptr) {
    backend->PrepareReduce();
    for (const GroupBuffers& group : problem.groups) {
      Reduce(problem.Reduced(group), group.shard, topology);
    }
  }
  AllReduce(topology.world, backend->MeasureGrads(), Reduction::kSum);
  AllReduce(topology.shards, backend->Update(), Reduction::kSum);
  backend->Finish();
  for (const GroupBuffers& group : problem.groups) {
    if (topology.shards != nullptr && group.weights.size > 0) {
      topology.shards->AllGather(group.weights);
    }
  }
}

}  // namespace paddle_ext::lamb
