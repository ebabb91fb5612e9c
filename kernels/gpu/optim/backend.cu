#include "kernels/gpu/optim/backend.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "kernels/gpu/optim/decisions.cuh"
#include "kernels/gpu/optim/gradients.cuh"
#include "kernels/gpu/optim/update.cuh"

namespace paddle_ext::gpu {
namespace {

using optim::Param;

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

StepPlan PlanStep(const optim::Problem& problem, StepStatus::Words* status, Workspace* workspace) {
  const std::vector<Param>& params = problem.params;
  StepPlan plan{};
  static_cast<optim::State&>(plan) = problem;
  plan.measure_layout = problem.measure_layout();
  plan.status = status;
  plan.param_count = static_cast<int>(params.size());
  const auto is_split = [&](const Param& param) { return problem.IsSplit(param); };
  plan.split_count = static_cast<int>(problem.partition.is_cut()
                                          ? problem.partition.model_size
                                          : std::count_if(params.begin(), params.end(), is_split));

  plan.params = workspace->Stage(params);
  plan.norm_slots = workspace->Stage(NormSlots(problem, plan.split_count));
  const auto stage_tiling = [&](Extent extent) {
    const auto size_of = [&](const Param& param) {
      return std::max<int64_t>(0, plan.RangeOf(param, extent).size());
    };
    return Tiling::Stage(params, size_of, workspace);
  };
  plan.whole_tiling = stage_tiling(Extent::kWhole);
  plan.shard_tiling = stage_tiling(Extent::kShard);

  plan.tile_squares = workspace->Reserve<double>(plan.whole_tiling.tiles);
  plan.measures = workspace->Reserve<double>(plan.measure_layout.size());
  plan.local_clip_factor = workspace->Reserve<float>(1);
  plan.grad_scales = workspace->Reserve<optim::GradScales>(1);
  plan.steps = workspace->Reserve<ParamStep>(plan.param_count);
  plan.tile_norms = workspace->Reserve<SquaredNorms>(plan.shard_tiling.tiles);
  plan.norms = workspace->Reserve<SquaredNorms>(std::max(plan.param_count, plan.split_count));
  return plan;
}

// The host never learns whether a step is skipped, so every kernel is launched and finds out.
class GpuBackend final : public optim::Backend {
 public:
  GpuBackend(const optim::Problem& problem, const StepPlan& plan, StepStatus* status, Stream stream)
      : problem_(problem), plan_(plan), status_(status), stream_(stream) {}

  void Accumulate(bool replace) override {
    Launch(AccumulateKernel, plan_.whole_tiling.tiles, stream_, plan_, replace);
  }

  void PrepareReduce() override {
    const int tiles = plan_.whole_tiling.tiles;
    if (plan_.clips_before_reduce()) {
      Launch(SquareKernel, tiles, stream_, plan_, Extent::kWhole);
      Launch(LocalClipKernel, 1, stream_, plan_);
    }
    if (plan_.clips_before_reduce() || MayLackAGrad()) Launch(PrepareKernel, tiles, stream_, plan_);
  }

  Span MeasureGrads() override {
    if (plan_.measures_grads()) {
      Launch(SquareKernel, plan_.shard_tiling.tiles, stream_, plan_, Extent::kShard);
    }
    Launch(MeasureKernel, 1, stream_, plan_);
    return {plan_.measures, plan_.measure_layout.size(), Element::kFloat64};
  }

  // On one rank, MeasureKernel has decided.
  void Decide() override {
    if (!plan_.alone()) Launch(DecideKernel, 1, stream_, plan_);
  }

  Span Update() override {
    VisitRule(plan_.options.rule, [&](auto rule) {
      Launch(MomentsKernel<decltype(rule)>, plan_.shard_tiling.tiles, stream_, plan_);
    });
    if (!NeedsNorms(plan_)) return {};
    Launch(NormsKernel, plan_.param_count, stream_, plan_);
    return {plan_.norms, 2 * int64_t{plan_.split_count}, Element::kFloat64};
  }

  // Whole parameters wait until here too, so that one launch updates all weights.
  void Finish() override {
    VisitRule(plan_.options.rule, [&](auto rule) {
      if constexpr (decltype(rule)::kNeedsNorms) {
        if (plan_.split_count > 0) Launch(SplitKernel, 1, stream_, plan_);
        Launch(WeightsKernel<decltype(rule)>, plan_.shard_tiling.tiles, stream_, plan_);
      }
    });
  }

  optim::Range NewlySkipped() override {
    const int64_t now = status_->skipped_in_a_row();
    const int64_t before = std::exchange(status_->last_seen_skipped, now);
    return {now < before ? 1 : before + 1, now + 1};
  }

 private:
  // What has been accumulated includes this call's gradients.
  bool MayLackAGrad() const {
    return std::any_of(problem_.params.begin(), problem_.params.end(),
                       [](const Param& param) { return param.grad == nullptr; });
  }

  const optim::Problem& problem_;
  StepPlan plan_;
  StepStatus* status_;
  Stream stream_;
};

}  // namespace

StepStatus* StatusOf(const int64_t* step) {
  static std::mutex mutex;
  // Never destroyed: at exit, CUDA may be gone first.
  static auto* const statuses = new std::map<const int64_t*, StepStatus>;
  const std::scoped_lock lock(mutex);
  return &(*statuses)[step];
}

std::unique_ptr<optim::Backend> MakeBackend(const optim::Problem& problem, const Scratch& scratch,
                                            StepStatus* status, Stream stream) {
  const uint64_t word = __atomic_exchange_n(&status->words->complaint, 0, __ATOMIC_RELAXED);
  optim::Complaint complaint;
  std::memcpy(static_cast<void*>(&complaint), &word, sizeof(word));
  if (complaint) Raise(complaint, " in an earlier step, which was skipped");
  const StepPlan plan = Workspace::Build(scratch, stream, [&](Workspace* workspace) {
    return PlanStep(problem, status->words.get(), workspace);
  });
  return std::make_unique<GpuBackend>(problem, plan, status, stream);
}

}  // namespace paddle_ext::gpu
