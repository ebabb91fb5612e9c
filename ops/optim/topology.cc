#include "ops/optim/topology.h"

#include <algorithm>
#include <numeric>

#include "kernels/base/errors.h"

namespace ext_ops {
namespace {

using paddle_ext::Fail;

void RequireParam(const char* list, int index, size_t count) {
  if (index < 0 || static_cast<size_t>(index) >= count) {
    Fail(list, " lists param[", index, "], but len(param) = ", count);
  }
}

// The inverse of `model_params`.
std::vector<int> ModelIndices(const std::vector<int>& model_params, size_t count) {
  constexpr int kAbsent = -1;
  std::vector<int> indices(count, kAbsent);
  if (model_params.empty()) std::iota(indices.begin(), indices.end(), 0);
  for (size_t model_index = 0; model_index < model_params.size(); ++model_index) {
    const int index = model_params[model_index];
    if (index == kAbsent) continue;
    RequireParam("model_params", index, count);
    if (indices[index] != kAbsent) Fail("model_params lists param[", index, "] twice");
    indices[index] = static_cast<int>(model_index);
  }
  if (const auto missing = std::find(indices.begin(), indices.end(), kAbsent);
      missing != indices.end()) {
    Fail("model_params does not list param[", missing - indices.begin(), "]");
  }
  return indices;
}

}  // namespace

StepGroups::StepGroups(paddle_ext::Device* device, const RankSettings& ranks) {
  const auto& [ring_ids, rank, nranks, hierarchical, part_group_id, model_params, copies] = ranks;
  if (part_group_id >= 0) topology_.parts = device->Group(part_group_id);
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

void StepGroups::DescribePart(const RankSettings& ranks,
                              paddle_ext::optim::Problem* problem) const {
  if (topology_.parts == nullptr) return;
  if (problem->clips_before_reduce()) {
    Fail("a part of a model needs clip_after_allreduce = true");
  }
  const size_t count = problem->params.size();
  const std::vector<int> model_indices = ModelIndices(ranks.model_params, count);
  std::vector<bool> is_copy(count);
  for (const int index : ranks.copies) {
    RequireParam("copies", index, count);
    is_copy[index] = true;
  }
  for (paddle_ext::optim::Param& param : problem->params) {
    param.copy = is_copy[param.index];
    param.model_index = model_indices[param.index];
  }
  problem->partition = {topology_.parts->rank(), topology_.parts->size(),
                        static_cast<int64_t>(std::max(count, ranks.model_params.size()))};
}

}  // namespace ext_ops
