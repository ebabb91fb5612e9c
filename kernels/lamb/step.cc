#include "kernels/lamb/step.h"

namespace paddle_ext::lamb {
namespace {

void Run(Communicator* communicator, void (Communicator::*collective)(Span), Span buffer) {
  if (communicator != nullptr && buffer.size > 0) (communicator->*collective)(buffer);
}

// Leaves means in place of the gradients. Unlike sums, these add up over ranks to what the
// gradients did, so gradients that the user keeps adding to after a step stay right.
void Reduce(Span grads, Range shard, const Topology& topology) {
  if (topology.replicas == nullptr) {
    Run(topology.world, &Communicator::AllReduceMean, grads);
  } else {
    Run(topology.shards, &Communicator::AllReduceMean, grads);
    Run(topology.replicas, &Communicator::AllReduceMean, grads.Part(shard.begin, shard.size()));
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
  Run(topology.world, &Communicator::AllReduceSum, backend->MeasureGrads());
  Run(topology.shards, &Communicator::AllReduceSum, backend->Update());
  backend->Finish();
  for (const GroupBuffers& group : problem.groups) {
    Run(topology.shards, &Communicator::AllGather, group.weights);
  }
}

}  // namespace paddle_ext::lamb
