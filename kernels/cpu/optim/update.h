// Applies an update rule to this rank's shard, in two passes: the moments, and then the weights.
#pragma once

#include <algorithm>
#include <array>
#include <mutex>
#include <utility>
#include <vector>

#include "kernels/cpu/machine.h"
#include "kernels/cpu/optim/loops.h"
#include "kernels/cpu/parallel.h"
#include "kernels/optim/decisions.h"

namespace paddle_ext::cpu {

using optim::Param;
using optim::SquaredNorms;

// The update of a tensor up to kMostKept elements is kept for its second pass; a larger one's is
// computed again, which bounds the memory. Up to kMostCached it stays in a core's own cache. Beyond
// that it only pushes the weights out, so it is streamed.
constexpr int64_t kMostCached = int64_t{1} << 18;
constexpr int64_t kMostKept = int64_t{3} << 20;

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

inline optim::Range InShard(const optim::State& state, const Param& param) {
  return Clamp(state.GroupOf(param).shard, param.elements);
}

// The part of the step's gradient that this rank's shard covers.
inline Span GradInShard(const optim::State& state, const Param& param) {
  const optim::Range range = InShard(state, param);
  return state.StepGrad(param).Part(range.begin - param.elements.begin, range.size());
}

// The loops prefetch along their arrays, but gradients outside the flat buffer lie far apart.
inline void PrefetchStart(Span span) {
  for (int64_t at = 0; at < std::min<int64_t>(span.bytes(), 1024); at += 64) {
    __builtin_prefetch(static_cast<const char*>(span.data) + at);
  }
}

// Begin and Finish are Backend's Update and Finish, for a step that is taken.
class ShardUpdate {
 public:
  ShardUpdate(const optim::Problem& problem, Machine machine)
      : problem_(problem), threads_(machine.threads), loops_(OptimLoopsOf(machine.vector_level)) {}

  Span Begin(const std::vector<const Param*>& params, float grad_scale) {
    grad_scale_ = grad_scale;
    const bool is_cut = problem_.partition.is_cut();
    if (is_cut) split_norms_.resize(problem_.partition.model_size);
    std::vector<const Param*> small;
    KeptUpdates kept;
    for (const Param* each : params) {
      const Param& param = *each;
      const int64_t size = InShard(problem_, param).size();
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
    ParallelFor(threads_, static_cast<int64_t>(small.size()), [&](size_t i) {
      if (i + 2 < small.size()) PrefetchStart(GradInShard(problem_, *small[i + 2]));
      UpdateSmall(*small[i]);
    });
    return {split_norms_.data(), 2 * static_cast<int64_t>(split_norms_.size()), Element::kFloat64};
  }

  void Finish() const {
    for (const auto& [param, slot] : split_) UpdateWeights(*param, nullptr, split_norms_[slot]);
  }

 private:
  StateBlock Block(const Param& param, int64_t index, float* direction) const {
    const optim::GroupBuffers& group = problem_.GroupOf(param);
    const optim::Range range = InShard(problem_, param);
    const Span grad = BlockOf(GradInShard(problem_, param), index);
    const int64_t begin = range.begin + index * kBlock;
    return {grad,
            group.weights.Part(begin, grad.size),
            group.masters + begin,
            group.moment1 + (begin - group.shard.begin),
            group.moment2 + (begin - group.shard.begin),
            direction != nullptr ? direction + index * kBlock : nullptr,
            direction != nullptr && range.size() > kMostCached};
  }

  Coefficients CoefficientsOf(const Param& param) const {
    return {MomentsOf(problem_, param, CorrectionsOf(problem_, param)), grad_scale_,
            problem_.options.rule, problem_.options.use_master_norm};
  }

  SquaredNorms UpdateMoments(const Param& param, float* direction) const {
    const Coefficients coefficients = CoefficientsOf(param);
    const int64_t count = BlockCount(InShard(problem_, param).size());
    std::vector<SquaredNorms> parts(count);
    ParallelFor(threads_, count, [&](int64_t i) {
      parts[i] = loops_.update_moments(Block(param, i, direction), coefficients);
    });
    SquaredNorms total{};
    for (const SquaredNorms& part : parts) {
      total.weight += part.weight;
      total.direction += part.direction;
    }
    return total;
  }

  void UpdateWeights(const Param& param, float* direction, SquaredNorms norms) const {
    const Coefficients coefficients = CoefficientsOf(param);
    const float step_size = StepSizeOf(problem_, param, norms);
    ParallelFor(threads_, BlockCount(InShard(problem_, param).size()), [&](int64_t i) {
      loops_.update_weights(Block(param, i, direction), coefficients, step_size);
    });
  }

  // Both passes over a parameter of one block, on the calling thread.
  void UpdateSmall(const Param& param) const {
    alignas(64) std::array<float, kBlock> direction;
    const StateBlock block = Block(param, 0, direction.data());
    const Coefficients coefficients = CoefficientsOf(param);
    const SquaredNorms norms = loops_.update_moments(block, coefficients);
    loops_.update_weights(block, coefficients, StepSizeOf(problem_, param, norms));
  }

  const optim::Problem& problem_;
  int threads_;
  const OptimLoops& loops_;

  float grad_scale_ = 1;
  std::vector<std::pair<const Param*, size_t>> split_;  // each with the place of its norms
  std::vector<SquaredNorms> split_norms_;
};

}  // namespace paddle_ext::cpu
