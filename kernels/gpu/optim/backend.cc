#include "kernels/gpu/optim/backend.h"

#include <algorithm>

#include "kernels/gpu/optim/launches.h"

namespace paddle_ext::gpu {
namespace {

// The host never learns whether a step is skipped, so every kernel is launched and finds out.
class GpuBackend final : public optim::Backend {
 public:
  GpuBackend(const optim::Problem& problem, const StepPlan& plan, StepAlarm* alarm, Stream stream)
      : problem_(problem), plan_(plan), alarm_(alarm), stream_(stream) {}

  void Accumulate(bool replace) override { AccumulateGrads(plan_, replace, stream_); }

  void PrepareReduce() override {
    if (plan_.clips_before_reduce()) {
      SquareGrads(plan_, Extent::kWhole, stream_);
      ChooseLocalClip(plan_, stream_);
    }
    if (plan_.clips_before_reduce() || MayLackAGrad()) PrepareGrads(plan_, stream_);
  }

  Span MeasureGrads() override {
    if (plan_.options.phase != optim::Phase::kUpdate) SquareGrads(plan_, Extent::kShard, stream_);
    MeasureShard(plan_, stream_);
    return {plan_.measures, plan_.measure_layout.size(), Element::kFloat64};
  }

  void Decide() override {
    if (!plan_.alone()) DecideStep(plan_, stream_);
  }

  Span Update() override {
    UpdateMoments(plan_, stream_);
    SumNorms(plan_, stream_);
    return {plan_.norms, 2 * int64_t{plan_.split_count}, Element::kFloat64};
  }

  // Whole parameters wait until here too, so that one launch updates all weights.
  void Finish() override {
    if (plan_.split_count > 0) SizeSplitSteps(plan_, stream_);
    UpdateWeights(plan_, stream_);
  }

  optim::Range NewlySkipped() override { return alarm_->NewlySkipped(); }

 private:
  // What has been accumulated includes this call's gradients.
  bool MayLackAGrad() const {
    return std::any_of(problem_.params.begin(), problem_.params.end(),
                       [](const optim::Param& param) { return param.grad == nullptr; });
  }

  const optim::Problem& problem_;
  StepPlan plan_;
  StepAlarm* alarm_;
  Stream stream_;
};

}  // namespace

int64_t WorkspaceBytes(const optim::Problem& problem) {
  Workspace sizes;
  PlanStep(problem, nullptr, &sizes);
  return sizes.bytes();
}

std::unique_ptr<optim::Backend> MakeBackend(const optim::Problem& problem, Span workspace,
                                            StepAlarm* alarm, Stream stream) {
  alarm->ThrowIfRaised();
  Workspace arrays(workspace);
  const StepPlan plan = PlanStep(problem, alarm->words(), &arrays);
  arrays.Upload(stream);
  return std::make_unique<GpuBackend>(problem, plan, alarm, stream);
}

}  // namespace paddle_ext::gpu
