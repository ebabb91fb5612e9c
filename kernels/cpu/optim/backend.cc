#include "kernels/cpu/optim/backend.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <vector>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/optim/update.h"
#include "kernels/cpu/parallel.h"
#include "kernels/optim/decisions.h"

namespace paddle_ext::cpu {
namespace {

using optim::GroupBuffers;
using optim::Param;
using optim::Range;

Span Part(Span span, Range range) { return span.Part(range.begin, range.size()); }

void Zero(Span span) { std::memset(span.data, 0, span.bytes()); }

class CpuBackend final : public optim::Backend {
 public:
  CpuBackend(const optim::Problem& problem, Machine machine)
      : problem_(problem),
        layout_(problem.measure_layout()),
        machine_(machine),
        loops_(OptimLoopsOf(machine.vector_level)),
        measures_(layout_.size()),
        update_(problem, machine) {
    // Among several ranks, one that raised now would leave the others waiting.
    if (problem.alone()) Raise(CheckScalars(problem_));
  }

  void Accumulate(bool replace) override {
    for (const Param& param : problem_.params) {
      const Span total = Part(problem_.GroupOf(param).accumulated, param.elements);
      bool& any = problem_.accumulated_any[param.index];
      any = (any && !replace) || param.grad != nullptr;
      if (param.grad == nullptr) {
        if (replace) Zero(total);
      } else if (replace) {
        Convert(total, problem_.OwnGrad(param), 1, machine_);
      } else {
        Add(total, problem_.OwnGrad(param), machine_);
      }
    }
    if (problem_.SkipRequested()) {  // remembered until the last call the way an overflow is
      const Param& first = problem_.params.front();
      float infinity = std::numeric_limits<float>::infinity();
      Convert(problem_.StepGrad(first).Part(0, 1), {&infinity, 1, Element::kFloat32}, 1, machine_);
      problem_.accumulated_any[first.index] = true;
    }
    *problem_.found_inf = false;
  }

  void PrepareReduce() override {
    for (const Param& param : problem_.params) {
      if (!problem_.HasLocalGrad(param)) Zero(problem_.StepGrad(param));
    }
    if (!problem_.clips_before_reduce()) return;
    const double squares = SumSquares([&](const Param& param) { return problem_.StepGrad(param); });
    const auto factor = static_cast<float>(optim::LocalClipFactor(problem_, squares));
    if (factor == 1) return;
    for (const Param& param : problem_.params) {
      const Span grad = problem_.StepGrad(param);
      if (param.clipped) Convert(grad, grad, factor, machine_);
    }
  }

  // Each call costs a message to every rank, so many ranks take fewer and larger pieces.
  int64_t PieceBytes() const override { return std::max<int64_t>(problem_.nranks, 8) << 19; }

  void NoteReduced(const GroupBuffers& group, Range part) override {
    is_measured_ = true;
    measures_[0] += SumSquares([&](const Param& param) {
      if (&problem_.GroupOf(param) != &group) return Span{};
      return Part(problem_.Reduced(group), Clamp(part, param.elements));
    });
  }

  Span MeasureGrads() override {
    if (!is_measured_ && problem_.measures_grads()) {
      measures_[0] = SumSquares([&](const Param& param) {
        const bool has_grad = problem_.nranks > 1 || problem_.HasLocalGrad(param);
        return has_grad ? GradInShard(problem_, param) : Span{};
      });
    }
    if (problem_.SkipRequested()) measures_[0] = std::numeric_limits<double>::infinity();
    for (const Param& param : problem_.params) {
      measures_[layout_.HasGrad(param)] = problem_.HasLocalGrad(param) ? 1 : 0;
    }
    if (!problem_.alone()) WriteMarks();
    return {measures_.data(), static_cast<int64_t>(measures_.size()), Element::kFloat64};
  }

  void Decide() override {
    const optim::Marks marks = layout_.MarksIn(measures_.data());
    bool param_differs = false;
    for (int64_t i = 0; i < layout_.marked_params(); ++i) param_differs |= marks.ParamDiffers(i);
    Raise(CheckScalars(problem_));
    optim::Raise({marks.Compare(param_differs)});
    grad_scales_ = optim::ChooseGradScales(problem_, measures_[0]);
  }

  Span Update() override {
    if (*problem_.found_inf) return {};
    updated_.reserve(problem_.params.size());
    for (const Param& param : problem_.params) {
      if (!(measures_[layout_.HasGrad(param)] > 0)) continue;
      const float scale = GradScaleOf(problem_, param, grad_scales_, layout_, measures_.data());
      const optim::Options& options = problem_.options;
      updated_.push_back(
          {&param, {MomentsOf(problem_, param, scale), options.rule, options.use_master_norm}});
    }
    return update_.Begin(updated_);
  }

  void Finish() override {
    optim::CountStep(problem_);
    if (*problem_.found_inf) return;
    update_.Finish();
    if (problem_.shared_beta_pow) {
      AdvanceBetaPowers(problem_, problem_.params.front());
    } else {
      for (const Updated& updated : updated_) AdvanceBetaPowers(problem_, *updated.param);
    }
  }

  Range NewlySkipped() override {
    if (!*problem_.found_inf || problem_.skipped_steps == nullptr) return {};
    return {problem_.skipped_steps[1], problem_.skipped_steps[1] + 1};
  }

 private:
  void WriteMarks() {
    const optim::Marks marks = layout_.MarksIn(measures_.data());
    double weights = 0;
    for (const Param& param : problem_.params) {
      if (problem_.partition.is_cut()) marks.WriteParam(param.model_index, param.settings_hash);
      weights += optim::HashWeight(problem_, param);
    }
    optim::WriteMarks(problem_, weights, marks);
  }

  // If each tensor is clipped by itself, this also adds to its own measure.
  template <typename SpanOf>
  double SumSquares(const SpanOf& span_of) {
    struct Block {
      const Param* param;
      Span values;
      double squares;
    };
    std::vector<Block> blocks;
    for (const Param& param : problem_.params) {
      const Span span = span_of(param);
      for (int64_t i = 0; i < BlockCount(span.size); ++i) {
        blocks.push_back({&param, BlockOf(span, i), 0});
      }
    }
    ParallelFor(machine_.threads, static_cast<int64_t>(blocks.size()), [&](size_t i) {
      if (i + 2 < blocks.size()) PrefetchStart(blocks[i + 2].values);
      blocks[i].squares = loops_.sum_squares(blocks[i].values);
    });
    double total = 0;
    for (const Block& block : blocks) {
      const double squares = block.squares * problem_.NormFactor(*block.param);
      total += squares;
      if (layout_.per_tensor) measures_[layout_.Squares(*block.param)] += squares;
    }
    return total;
  }

  const optim::Problem& problem_;
  optim::MeasureLayout layout_;
  Machine machine_;
  const OptimLoops& loops_;

  std::vector<double> measures_;
  bool is_measured_ = false;  // piece by piece, as the gradients were reduced
  optim::GradScales grad_scales_{};
  std::vector<Updated> updated_;  // those with a gradient on any rank
  ShardUpdate update_;
};

}  // namespace

std::unique_ptr<optim::Backend> MakeBackend(const optim::Problem& problem, Machine machine) {
  return std::make_unique<CpuBackend>(problem, machine);
}

}  // namespace paddle_ext::cpu
