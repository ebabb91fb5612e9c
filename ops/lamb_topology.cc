#include "ops/lamb_topology.h"

#include "kernels/errors.h"

namespace ext_ops {

using paddle_ext::Fail;

LambGroups::LambGroups(paddle_ext::Device* device, const std::vector<int>& ring_ids, int rank,
                       int nranks, bool hierarchical) {
  // These ride in ring_ids, because a saved program has no value for a newer attribute.
  if (ring_ids.size() > 3) {
    topology_.parts = device->Group(ring_ids[3]);
    copies_.assign(ring_ids.begin() + 4, ring_ids.end());
  }
  if (nranks == 1) return;
  if (ring_ids.empty()) Fail("ring_ids is empty, but nranks = ", nranks);
  topology_.world = topology_.shards = device->Group(ring_ids[0]);
  if (topology_.world->rank() != rank || topology_.world->size() != nranks) {
    Fail("got rank = ", rank, ", nranks = ", nranks, ", but this process is rank ",
         topology_.world->rank(), " of ", topology_.world->size(), " in group ", ring_ids[0]);
  }
  // Paddle has no process group for a single rank.
  if (ring_ids.size() > 1)
    topology_.shards = ring_ids[1] < 0 ? nullptr : device->Group(ring_ids[1]);
  if (nranks % nshards() != 0) {
    Fail("ring_ids[1] has ", nshards(), " ranks, which does not divide nranks = ", nranks);
  }
  if (!hierarchical) return;
  if (ring_ids.size() < 3)
    Fail("use_hierarchical_allreduce needs 3 ring_ids, got ", ring_ids.size());
  topology_.replicas = device->Group(ring_ids[2]);
  if (topology_.replicas->size() * nshards() != nranks) {
    Fail("ring_ids[2] has ", topology_.replicas->size(), " ranks, but there are ",
         nranks / nshards(), " nodes");
  }
}

void LambGroups::DescribePart(paddle_ext::lamb::Problem* problem) const {
  if (topology_.parts == nullptr) return;
  if (problem->options.max_grad_norm > 0 && !problem->options.clip_after_reduce) {
    Fail("ring_ids[3] partitions the model, which needs clip_after_allreduce = true");
  }
  problem->partitioned = true;
  std::vector<bool> is_copy(problem->params.size());
  for (const int index : copies_) {
    if (index < 0 || static_cast<size_t>(index) >= is_copy.size()) {
      Fail("ring_ids lists param[", index, "] as a copy, but len(param) = ", is_copy.size());
    }
    is_copy[index] = true;
  }
  for (paddle_ext::lamb::Param& param : problem->params) param.copy = is_copy[param.index];
}

}  // namespace ext_ops
