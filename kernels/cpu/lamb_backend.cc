#include "kernels/cpu/lamb_backend.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <mutex>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/errors.h"
#include "kernels/cpu/convert.h"
#include "kernels/cpu/parallel.h"

namespace paddle_ext::cpu {
namespace {

using lamb::GroupBuffers;
using lamb::Param;
using lamb::Range;

// The update of a tensor up to kMostKept elements is kept for its second pass; a larger one's is
// computed again, which bounds the memory. Up to kMostCached it stays in a core's own cache. Beyond
// that it only pushes the weights out, so it is streamed.
constexpr int64_t kMostCached = int64_t{1} << 18;
constexpr int64_t kMostKept = int64_t{3} << 20;

Span Part(Span span, Range range) { return span.Part(range.begin, range.size()); }

void Zero(Span span) { std::memset(span.data, 0, span.bytes()); }

template <typename Bits>
Bits BitsAt(const void* values, int64_t index) {
  Bits bits = 0;
  std::memcpy(&bits, static_cast<const Bits*>(values) + index, sizeof(bits));
  return bits;
}

// The loops prefetch along their arrays, but gradients outside the flat buffer lie far apart.
void PrefetchStart(Span span) {
  for (int64_t at = 0; at < std::min<int64_t>(span.bytes(), 1024); at += 64) {
    __builtin_prefetch(static_cast<const char*>(span.data) + at);
  }
}

// Exclusive use of the process's one buffer of kept updates, which outlives a step so that its
// pages are faulted in once.
class KeptUpdates {
 public:
  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): only the lock's holder may
  float* Reserve(int64_t size) {
    if (size > kMostKept) return nullptr;
    if (size > kLine * static_cast<int64_t>(lines_.size())) {
      lines_ = std::vector<Line>((size + kLine - 1) / kLine);
    }
    return lines_.front().values.data();
  }

 private:
  static constexpr int64_t kLine = 16;
  struct alignas(64) Line {
    std::array<float, kLine> values;
  };

  static inline std::mutex mutex_;
  static inline std::vector<Line> lines_;
  std::scoped_lock<std::mutex> lock_{mutex_};
};

class CpuBackend final : public lamb::Backend {
 public:
  CpuBackend(const lamb::Problem& problem, Machine machine)
      : problem_(problem),
        options_(problem.options),
        layout_(problem.measure_layout()),
        machine_(machine),
        loops_(machine.loops()) {
    // Among several ranks, one that raised now would leave the others waiting.
    if (problem.alone()) RequireUsableScalars();
  }

  void Accumulate(bool replace) override {
    for (const Param& param : problem_.params) {
      const Span total = Part(problem_.GroupOf(param).accumulated, param.elements);
      bool& any = problem_.accumulated_any[param.index];
      any = (any && !replace) || param.grad != nullptr;
      if (param.grad == nullptr) {
        if (replace) Zero(total);
      } else if (replace) {
        Convert(total, OwnGrad(param), 1, machine_);
      } else {
        Add(total, OwnGrad(param), machine_);
      }
    }
    if (SkipRequested()) {  // remembered until the last call the way an overflow is
      const Param& first = problem_.params.front();
      float infinity = std::numeric_limits<float>::infinity();
      Convert(Grad(first).Part(0, 1), {&infinity, 1, Element::kFloat32}, 1, machine_);
      problem_.accumulated_any[first.index] = true;
    }
    *problem_.found_inf = false;
  }

  void PrepareReduce() override {
    for (const Param& param : problem_.params) {
      if (!HasLocalGrad(param)) Zero(Grad(param));
    }
    if (options_.clip_after_reduce || options_.max_grad_norm <= 0) return;
    const double squares = SumSquares([&](const Param& param) { return Grad(param); });
    const auto factor = static_cast<float>(LocalClipFactor(squares));
    if (factor == 1) return;
    for (const GroupBuffers& group : problem_.groups) {
      Convert(problem_.Reduced(group), problem_.Reduced(group), factor, machine_);
    }
  }

  // Each call costs a message to every rank, so many ranks take fewer and larger pieces.
  int64_t PieceBytes() const override { return std::max<int64_t>(problem_.nranks, 8) << 19; }

  void NoteReduced(const GroupBuffers& group, Range part) override {
    reduced_squares_ = reduced_squares_.value_or(0) + SumSquares([&](const Param& param) {
                         if (&problem_.GroupOf(param) != &group) return Span{};
                         return Part(problem_.Reduced(group), Clamp(part, param.elements));
                       });
  }

  Span MeasureGrads() override {
    const auto piece = [&](const Param& param) {
      if (options_.phase == lamb::Phase::kUpdate) return Span{};
      return problem_.nranks > 1 || HasLocalGrad(param) ? GradPiece(param) : Span{};
    };
    const double squares = reduced_squares_ ? *reduced_squares_ : SumSquares(piece);
    measures_.resize(layout_.size());
    measures_[0] = SkipRequested() ? std::numeric_limits<double>::infinity() : squares;
    for (const Param& param : problem_.params) {
      measures_[layout_.HasGrad(param)] = HasLocalGrad(param) ? 1 : 0;
    }
    if (!problem_.alone()) WriteMarks();
    return {measures_.data(), static_cast<int64_t>(measures_.size()), Element::kFloat64};
  }

  void Decide() override {
    const lamb::Marks marks = layout_.MarksIn(measures_.data());
    bool param_differs = false;
    for (int64_t i = 0; i < layout_.marked_params(); ++i) param_differs |= marks.ParamDiffers(i);
    const lamb::Difference difference = marks.Compare(param_differs);
    RequireUsableScalars();
    if (difference != lamb::Difference::kNone) Fail(Describe(difference));
    ChooseGradScale();
  }

  Span Update() override {
    if (*problem_.found_inf) return {};

    const bool is_cut = problem_.partition.is_cut();
    if (is_cut) split_norms_.resize(problem_.partition.model_size);
    std::vector<const Param*> small;
    KeptUpdates kept;
    for (const Param& param : problem_.params) {
      if (!HasGrad(param)) continue;
      const int64_t size = Piece(param).size();
      if (problem_.IsSplit(param)) {
        const size_t slot = is_cut ? param.model_index : split_norms_.size();
        if (!is_cut) split_norms_.emplace_back();
        split_.emplace_back(&param, slot);
        split_norms_[slot] = UpdateMoments(param, nullptr);
      } else if (size > kBlock) {
        float* direction = kept.Reserve(size);
        UpdateWeights(param, direction, UpdateMoments(param, direction));
      } else if (size > 0) {
        small.push_back(&param);
      }
    }
    ParallelFor(machine_.threads, static_cast<int64_t>(small.size()), [&](size_t i) {
      if (i + 2 < small.size()) PrefetchStart(GradPiece(*small[i + 2]));
      UpdateSmall(*small[i]);
    });
    return {split_norms_.data(), 2 * static_cast<int64_t>(split_norms_.size()), Element::kFloat64};
  }

  void Finish() override {
    if (int64_t* skipped = problem_.skipped_steps) {
      skipped[0] += *problem_.found_inf ? 1 : 0;
      skipped[1] = *problem_.found_inf ? skipped[1] + 1 : 0;
    }
    if (*problem_.found_inf) return;
    for (const auto& [param, slot] : split_) UpdateWeights(*param, nullptr, split_norms_[slot]);

    const DenormalMode flush(Denormals::kFlush);
    const auto advance = [&](int64_t index) {
      problem_.beta1_pow[index] *= options_.beta1;
      problem_.beta2_pow[index] *= options_.beta2;
    };
    if (problem_.shared_beta_pow) {
      advance(0);
    } else {
      for (const Param& param : problem_.params) {
        if (HasGrad(param)) advance(param.index);
      }
    }
    ++*problem_.step;
  }

 private:
  void RequireUsableScalars() const {
    if (!std::isfinite(*problem_.learning_rate)) {
      Fail("learning_rate must be finite, got learning_rate = ", *problem_.learning_rate);
    }
    if (!std::isfinite(*problem_.loss_scale) || *problem_.loss_scale <= 0) {
      Fail("global_scale must be positive and finite, got global_scale = ", *problem_.loss_scale);
    }
  }

  void WriteMarks() {
    const lamb::Marks marks = layout_.MarksIn(measures_.data());
    double weights = 0;
    for (const Param& param : problem_.params) {
      if (problem_.partition.is_cut()) marks.WriteParam(param.model_index, param.settings_hash);
      const void* values = problem_.GroupOf(param).weights.data;
      weights += lamb::HashSample(param.index, param.elements, [&](int64_t at) -> uint64_t {
        return param.half ? BitsAt<uint16_t>(values, at) : BitsAt<uint32_t>(values, at);
      });
    }
    const uint64_t settings = lamb::Hash(lamb::Hash(problem_.settings_hash, *problem_.step),
                                         BitsAt<uint32_t>(problem_.loss_scale, 0));
    marks.Write(problem_.partition.part, !std::isfinite(*problem_.learning_rate),
                BitsAt<uint32_t>(problem_.learning_rate, 0), settings, weights);
  }

  bool SkipRequested() const { return problem_.skip_update != nullptr && *problem_.skip_update; }

  bool HasLocalGrad(const Param& param) const {
    return problem_.accumulating() ? problem_.accumulated_any[param.index] : param.grad != nullptr;
  }
  // On any rank.
  bool HasGrad(const Param& param) const { return measures_[layout_.HasGrad(param)] > 0; }

  // The gradient of this call.
  Span OwnGrad(const Param& param) const {
    return {const_cast<void*>(param.grad), param.elements.size(),
            problem_.GroupOf(param).grads.element};
  }
  // The gradient that the step uses.
  Span Grad(const Param& param) const {
    if (!problem_.accumulating() && param.grad != nullptr) return OwnGrad(param);
    return Part(problem_.Reduced(problem_.GroupOf(param)), param.elements);
  }

  Range Piece(const Param& param) const {
    return Clamp(problem_.GroupOf(param).shard, param.elements);
  }
  Span GradPiece(const Param& param) const {
    return Grad(param).Part(Piece(param).begin - param.elements.begin, Piece(param).size());
  }

  LambBlock Block(const Param& param, int64_t index, float* direction) const {
    const GroupBuffers& group = problem_.GroupOf(param);
    const Span grad = BlockOf(GradPiece(param), index);
    const int64_t begin = Piece(param).begin + index * kBlock;
    return {grad,
            group.weights.Part(begin, grad.size),
            group.masters + begin,
            group.moment1 + (begin - group.shard.begin),
            group.moment2 + (begin - group.shard.begin),
            direction != nullptr ? direction + index * kBlock : nullptr,
            direction != nullptr && Piece(param).size() > kMostCached};
  }

  template <typename SpanOf>
  double SumSquares(const SpanOf& span_of) const {
    std::vector<Span> blocks;
    std::vector<double> sums;
    for (const Param& param : problem_.params) {
      const Span span = span_of(param);
      for (int64_t i = 0; i < BlockCount(span.size); ++i) blocks.push_back(BlockOf(span, i));
      sums.resize(blocks.size(), param.norm_factor());
    }
    ParallelFor(machine_.threads, static_cast<int64_t>(blocks.size()), [&](size_t i) {
      if (i + 2 < blocks.size()) PrefetchStart(blocks[i + 2]);
      sums[i] *= loops_.sum_squares(blocks[i]);
    });
    return std::accumulate(sums.begin(), sums.end(), 0.0);
  }

  // Undoes a division by the number of ranks that each rank has made already.
  double RankFactor() const {
    return options_.grad_scaled_by_nranks ? static_cast<double>(problem_.nranks) : 1.0;
  }

  double LocalClipFactor(double squares) const {
    if (!std::isfinite(squares)) return 1;
    const double limit = double{*problem_.loss_scale} * options_.max_grad_norm;
    return std::min(1.0, limit / (RankFactor() * std::sqrt(squares) + 1e-6));
  }

  void ChooseGradScale() {
    // Each shard was counted once for every rank that holds it.
    const double squares =
        measures_[0] * static_cast<double>(problem_.nshards) / static_cast<double>(problem_.nranks);
    double scale = RankFactor() / *problem_.loss_scale;
    const double norm =
        options_.phase == lamb::Phase::kUpdate ? *problem_.grad_norm : scale * std::sqrt(squares);
    if (options_.max_grad_norm > 0 && options_.clip_after_reduce) {
      scale *= std::min(1.0, options_.max_grad_norm / (norm + 1e-6));
    } else if (options_.max_grad_norm > 0 && problem_.nranks == 1) {
      scale *= LocalClipFactor(squares);
    }
    grad_scale_ = static_cast<float>(scale);
    *problem_.found_inf = !std::isfinite(norm);
    if (problem_.grad_norm != nullptr) *problem_.grad_norm = static_cast<float>(norm);
  }

  LambCoefficients Coefficients(const Param& param) const {
    const int64_t index = problem_.shared_beta_pow ? 0 : param.index;
    return {grad_scale_, options_.beta1, options_.beta2, 1 / (1 - problem_.beta1_pow[index]),
            1 / std::sqrt(1 - problem_.beta2_pow[index]),
            // With an epsilon of 0, an element that never had a gradient would become 0 / 0.
            std::max(options_.epsilon, std::numeric_limits<float>::min()), param.decay,
            options_.use_master_norm};
  }

  float StepSize(const Param& param, SquaredNorms norms) const {
    const double trust_ratio =
        norms.weight > 0 && norms.direction > 0 ? std::sqrt(norms.weight / norms.direction) : 1;
    return static_cast<float>(trust_ratio * *problem_.learning_rate * param.rate);
  }

  SquaredNorms UpdateMoments(const Param& param, float* direction) const {
    const LambCoefficients coefficients = Coefficients(param);
    const int64_t count = BlockCount(Piece(param).size());
    std::vector<SquaredNorms> parts(count);
    ParallelFor(machine_.threads, count, [&](int64_t i) {
      parts[i] = loops_.lamb_moments(Block(param, i, direction), coefficients);
    });
    SquaredNorms total{};
    for (const SquaredNorms& part : parts) {
      total.weight += part.weight;
      total.direction += part.direction;
    }
    return total;
  }

  void UpdateWeights(const Param& param, float* direction, SquaredNorms norms) const {
    const LambCoefficients coefficients = Coefficients(param);
    const float step_size = StepSize(param, norms);
    ParallelFor(machine_.threads, BlockCount(Piece(param).size()), [&](int64_t i) {
      loops_.lamb_weights(Block(param, i, direction), coefficients, step_size);
    });
  }

  // Both passes over a parameter of one block, on the calling thread.
  void UpdateSmall(const Param& param) const {
    alignas(64) std::array<float, kBlock> direction;
    const LambBlock block = Block(param, 0, direction.data());
    const LambCoefficients coefficients = Coefficients(param);
    const SquaredNorms norms = loops_.lamb_moments(block, coefficients);
    loops_.lamb_weights(block, coefficients, StepSize(param, norms));
  }

  const lamb::Problem& problem_;
  const lamb::Options& options_;
  lamb::MeasureLayout layout_;
  Machine machine_;
  const Loops& loops_;

  std::optional<double> reduced_squares_;
  std::vector<double> measures_;
  float grad_scale_ = 1;
  std::vector<std::pair<const Param*, size_t>> split_;  // each with the place of its norms
  std::vector<SquaredNorms> split_norms_;
};

}  // namespace

std::unique_ptr<lamb::Backend> MakeLambBackend(const lamb::Problem& problem, Machine machine) {
  return std::make_unique<CpuBackend>(problem, machine);
}

}  // namespace paddle_ext::cpu
