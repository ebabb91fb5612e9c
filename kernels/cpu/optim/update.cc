#include "kernels/cpu/optim/update.h"

#include <algorithm>
#include <array>
#include <mutex>

#include "kernels/cpu/parallel.h"
#include "kernels/optim/decisions.h"

namespace paddle_ext::cpu {
namespace {

using optim::Param;
using optim::SquaredNorms;

// The update of a tensor up to kMostKept elements is kept for its second pass; a larger one's is
// computed again, which bounds the memory.
constexpr int64_t kMostKept = int64_t{3} << 20;

// Exclusive use of the process's one buffer of kept updates, which outlives a step so that its
// pages are faulted in once.
class KeptUpdates {
 public:
  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): only the lock's holder may
  float* Reserve(int64_t size) {
    if (size > kMostKept) return nullptr;
    static auto* const kept = [] {
      auto* memory = new Memory;  // untouched, so that a small model pays for little of it
      PreferHugePages(memory, sizeof(Memory));
      return memory;
    }();
    return kept->values.data();
  }

 private:
  struct alignas(2 << 20) Memory {
    std::array<float, kMostKept> values;
  };

  static inline std::mutex mutex_;
  std::scoped_lock<std::mutex> lock_{mutex_};
};

optim::Range InShard(const optim::State& state, const Param& param) {
  return Clamp(state.GroupOf(param).shard, param.elements);
}

KeptMove BlockOfMove(KeptMove move, int64_t index) {
  if (index >= BlockCount(move.weight.size)) return {};
  const int64_t begin = index * kBlock;
  return {BlockOf(move.weight, index), move.master + begin, move.direction + begin, move.step_size};
}

}  // namespace

Span GradInShard(const optim::State& state, const Param& param) {
  const optim::Range range = InShard(state, param);
  return state.StepGrad(param).Part(range.begin - param.elements.begin, range.size());
}

void PrefetchStart(Span span) {
  for (int64_t at = 0; at < std::min<int64_t>(span.bytes(), 1024); at += 64) {
    __builtin_prefetch(static_cast<const char*>(span.data) + at);
  }
}

Span ShardUpdate::Begin(const std::vector<Updated>& all) {
  if (!NeedsNorms(problem_)) {
    UpdateAtOnce(all);
    return {};
  }
  const bool is_cut = problem_.partition.is_cut();
  if (is_cut) split_norms_.resize(problem_.partition.model_size);
  std::vector<const Updated*> small;
  KeptUpdates kept;
  KeptMove waiting{};  // for the next first pass, which it overlaps with
  for (const Updated& updated : all) {
    const Param& param = *updated.param;
    const int64_t size = InShard(problem_, param).size();
    if (problem_.IsSplit(param)) {
      const size_t slot = is_cut ? param.model_index : split_norms_.size();
      if (!is_cut) split_norms_.emplace_back();
      split_.emplace_back(&updated, slot);
      split_norms_[slot] = UpdateMoments(updated, nullptr, std::exchange(waiting, {}));
    } else if (size > kBlock) {
      float* direction = kept.Reserve(size);
      const SquaredNorms norms = UpdateMoments(updated, direction, std::exchange(waiting, {}));
      if (direction != nullptr) {
        waiting = MoveOf(param, direction, norms);
      } else {
        UpdateWeights(updated, norms);
      }
    } else if (size > 0) {
      small.push_back(&updated);
    }
  }
  MoveWeights(waiting);
  ParallelFor(threads_, static_cast<int64_t>(small.size()), [&](size_t i) {
    if (i + 2 < small.size()) PrefetchStart(GradInShard(problem_, *small[i + 2]->param));
    UpdateSmall(*small[i]);
  });
  return {split_norms_.data(), 2 * static_cast<int64_t>(split_norms_.size()), Element::kFloat64};
}

void ShardUpdate::Finish() const {
  for (const auto& [updated, slot] : split_) UpdateWeights(*updated, split_norms_[slot]);
}

KeptMove ShardUpdate::MoveOf(const Param& param, const float* direction, SquaredNorms norms) const {
  const optim::GroupBuffers& group = problem_.GroupOf(param);
  const optim::Range range = InShard(problem_, param);
  return {group.weights.Part(range.begin, range.size()), group.masters + range.begin, direction,
          StepSizeOf(problem_, param, norms)};
}

StateBlock ShardUpdate::Block(const Param& param, int64_t index, float* direction) const {
  const optim::GroupBuffers& group = problem_.GroupOf(param);
  const optim::Range range = InShard(problem_, param);
  const Span grad = BlockOf(GradInShard(problem_, param), index);
  const int64_t begin = range.begin + index * kBlock;
  const int64_t in_shard = begin - group.shard.begin;
  return {grad,
          group.weights.Part(begin, grad.size),
          group.masters + begin,
          group.moment1 + in_shard,
          group.moment2 + in_shard,
          group.moment2_max != nullptr ? group.moment2_max + in_shard : nullptr,
          direction != nullptr ? direction + index * kBlock : nullptr};
}

void ShardUpdate::UpdateAtOnce(const std::vector<Updated>& all) const {
  std::vector<std::pair<const Updated*, int64_t>> blocks;
  for (const Updated& updated : all) {
    const int64_t count = BlockCount(InShard(problem_, *updated.param).size());
    for (int64_t i = 0; i < count; ++i) blocks.emplace_back(&updated, i);
  }
  ParallelFor(threads_, static_cast<int64_t>(blocks.size()), [&](size_t i) {
    if (i + 2 < blocks.size() && blocks[i + 2].second == 0) {
      PrefetchStart(GradInShard(problem_, *blocks[i + 2].first->param));
    }
    const auto& [param, coefficients] = *blocks[i].first;
    loops_.update_at_once(Block(*param, blocks[i].second, nullptr), coefficients,
                          StepSizeOf(problem_, *param, {}));
  });
}

SquaredNorms ShardUpdate::UpdateMoments(const Updated& updated, float* direction,
                                        KeptMove earlier) const {
  const int64_t count = BlockCount(InShard(problem_, *updated.param).size());
  const bool overlaps = earlier.weight.element == problem_.GroupOf(*updated.param).weights.element;
  MoveWeights(earlier, overlaps ? count : 0);
  std::vector<SquaredNorms> parts(count);
  ParallelFor(threads_, count, [&](int64_t i) {
    parts[i] = loops_.update_moments(Block(*updated.param, i, direction), updated.coefficients,
                                     overlaps ? BlockOfMove(earlier, i) : KeptMove{});
  });
  SquaredNorms total{};
  for (const SquaredNorms& part : parts) {
    total.weight += part.weight;
    total.direction += part.direction;
  }
  return total;
}

void ShardUpdate::MoveWeights(KeptMove move, int64_t first_block) const {
  const int64_t count = BlockCount(move.weight.size) - first_block;
  if (count <= 0) return;
  ParallelForBack(threads_, count,
                  [&](int64_t i) { loops_.move_weights(BlockOfMove(move, first_block + i)); });
}

void ShardUpdate::UpdateWeights(const Updated& updated, SquaredNorms norms) const {
  const Param& param = *updated.param;
  const float step_size = StepSizeOf(problem_, param, norms);
  const auto update = [&](int64_t i) {
    loops_.update_weights(Block(param, i, nullptr), updated.coefficients, step_size);
  };
  ParallelForBack(threads_, BlockCount(InShard(problem_, param).size()), update);
}

// Both passes over a parameter of one block, on the calling thread.
void ShardUpdate::UpdateSmall(const Updated& updated) const {
  const auto& [param, coefficients] = updated;
  alignas(64) std::array<float, kBlock> direction;
  const StateBlock block = Block(*param, 0, direction.data());
  const SquaredNorms norms = loops_.update_moments(block, coefficients, {});
  loops_.move_weights(MoveOf(*param, direction.data(), norms));
}

}  // namespace paddle_ext::cpu
