#include "kernels/optim/step.h"

#include <algorithm>

#include "kernels/comm/protocol.h"

namespace paddle_ext::optim {
namespace {

void AllReduce(Communicator* communicator, Span buffer, Reduction reduction) {
  if (communicator != nullptr && buffer.size > 0) communicator->AllReduce(buffer, reduction);
}

// Leaves means in place of the gradients. Unlike sums, these add up over ranks to what the
// gradients did, so gradients that the user keeps adding to after a step stay right.
void Reduce(Span grads, const GroupBuffers& group, Backend* backend, const Topology& topology) {
  if (topology.replicas != nullptr) {
    AllReduce(topology.shards, grads, Reduction::kMean);
    AllReduce(topology.replicas, grads.Part(group.shard.begin, group.shard.size()),
              Reduction::kMean);
    return;
  }
  const int shard = topology.shards != nullptr ? topology.shards->rank() : 0;
  const int nshards = topology.shards != nullptr ? topology.shards->size() : 1;
  for (int64_t begin = 0, size = 0; begin < grads.size; begin += size) {
    size = std::min(backend->PieceBytes() / SizeOf(grads.element), grads.size - begin);
    AllReduce(topology.world, grads.Part(begin, size), Reduction::kMean);
    const comm::Slice part = comm::SliceOf(size, shard, nshards, /*alignment=*/1);
    backend->NoteReduced(group, {begin + part.begin, begin + part.begin + part.size});
  }
}

// Returns false in the middle of an accumulation.
bool CollectGrads(const Problem& problem, Backend* backend) {
  if (problem.accumulating()) {
    const int steps = problem.options.accumulation_steps;
    backend->Accumulate(/*replace=*/*problem.calls % steps == 0);
    if (++*problem.calls % steps != 0) return false;
  }
  // Another part may have a gradient for its piece of a parameter that has none here.
  if (!problem.alone()) backend->PrepareReduce();
  return true;
}

}  // namespace

void Step(const Problem& problem, Backend* backend, const Topology& topology) {
  const Phase phase = problem.options.phase;
  const bool collects =
      phase == Phase::kWhole || phase == Phase::kMeasure || phase == Phase::kCollect;
  *problem.stop_update = collects && !CollectGrads(problem, backend);
  if (*problem.stop_update || phase == Phase::kCollect) return;
  if (collects && topology.world != nullptr) {
    for (const GroupBuffers& group : problem.groups) {
      Reduce(problem.Reduced(group), group, backend, topology);
    }
  }
  const Span measures = backend->MeasureGrads();
  AllReduce(topology.world, measures, Reduction::kSum);
  AllReduce(topology.parts, measures, Reduction::kSum);
  backend->Decide();
  if (phase == Phase::kMeasure) return;
  const Span norms = backend->Update();
  AllReduce(topology.shards, norms, Reduction::kSum);
  AllReduce(topology.parts, norms, Reduction::kSum);
  backend->Finish();
  for (const GroupBuffers& group : problem.groups) {
    if (topology.shards != nullptr && group.weights.size > 0) {
      topology.shards->AllGather(group.weights);
    }
  }
}

}  // namespace paddle_ext::optim
