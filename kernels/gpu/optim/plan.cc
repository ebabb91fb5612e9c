#include "kernels/gpu/optim/plan.h"

#include <algorithm>
#include <vector>

namespace paddle_ext::gpu {
namespace {

using optim::Param;
using optim::SquaredNorms;

Tiling StageTiling(const StepPlan& plan, const std::vector<Param>& params, Extent extent,
                   Workspace* workspace) {
  const std::vector<int> first = FirstTiles(params, [&](const Param& param) {
    return std::max<int64_t>(0, plan.RangeOf(param, extent).size());
  });
  return {workspace->Stage(first), plan.param_count, first.back()};
}

std::vector<int> NormSlots(const optim::Problem& problem, int split_count) {
  std::vector<int> slots;
  slots.reserve(problem.params.size());
  int next_split = 0;
  int next_whole = split_count;
  for (const Param& param : problem.params) {
    if (problem.partition.is_cut()) {
      slots.push_back(param.model_index);
    } else {
      slots.push_back(problem.IsSplit(param) ? next_split++ : next_whole++);
    }
  }
  return slots;
}

}  // namespace

StepPlan PlanStep(const optim::Problem& problem, StepAlarm::Words* alarm, Workspace* workspace) {
  const std::vector<Param>& params = problem.params;
  StepPlan plan{};
  static_cast<optim::State&>(plan) = problem;
  plan.measure_layout = problem.measure_layout();
  plan.alarm = alarm;
  plan.param_count = static_cast<int>(params.size());
  const auto is_split = [&](const Param& param) { return problem.IsSplit(param); };
  plan.split_count = static_cast<int>(problem.partition.is_cut()
                                          ? problem.partition.model_size
                                          : std::count_if(params.begin(), params.end(), is_split));

  plan.params = workspace->Stage(params);
  plan.norm_slots = workspace->Stage(NormSlots(problem, plan.split_count));
  plan.whole_tiling = StageTiling(plan, params, Extent::kWhole, workspace);
  plan.shard_tiling = StageTiling(plan, params, Extent::kShard, workspace);

  plan.tile_squares = workspace->Reserve<double>(plan.whole_tiling.tiles);
  plan.measures = workspace->Reserve<double>(plan.measure_layout.size());
  plan.local_clip_factor = workspace->Reserve<float>(1);
  plan.grad_scale = workspace->Reserve<float>(1);
  plan.steps = workspace->Reserve<ParamStep>(plan.param_count);
  plan.tile_norms = workspace->Reserve<SquaredNorms>(plan.shard_tiling.tiles);
  plan.norms = workspace->Reserve<SquaredNorms>(std::max(plan.param_count, plan.split_count));
  return plan;
}

}  // namespace paddle_ext::gpu
