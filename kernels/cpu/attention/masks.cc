#include "kernels/cpu/attention/masks.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/attention/loops.h"
#include "kernels/cpu/parallel.h"

namespace paddle_ext::cpu {
namespace {

constexpr int64_t kBlockKeys = 16;
// Leaving out fewer keys between two runs would not pay for the further products.
constexpr int64_t kLeastHole = 48;

}  // namespace

AttentionMasks::AttentionMasks(const attention::Problem& problem, Machine machine)
    : problem_(problem),
      machine_(machine),
      blocks_((problem.k.length + kBlockKeys - 1) / kBlockKeys),
      tiles_(problem.mask.added != nullptr || problem.mask.allowed != nullptr ? 1 : 0) {
  const int64_t keys = problem.k.length;
  if (problem.causal || problem.mask.queries > 1) tiles_ = TileCount(problem.q.length);
  if (problem.causal) {
    causal_.assign(problem.q.length, 0);
    causal_.resize(problem.q.length + keys, problem.masked_score);
  }
  const int64_t count = problem.mask.batch * problem.mask.heads * tiles_;
  const int64_t threads = std::min<int64_t>(machine.threads, count);
  nearest_.resize(count * blocks_);
  std::vector<float> scratch(threads * 3 * keys);
  ParallelFor(machine.threads, threads, [&](int64_t thread) {
    for (int64_t i = thread; i < count; i += threads) {
      Measure(i / tiles_, i % tiles_, scratch.data() + thread * 3 * keys);
    }
  });
}

int64_t AttentionMasks::Offset(int64_t slice, int64_t query) const {
  const attention::Mask& mask = problem_.mask;
  return (slice * mask.queries + (mask.queries > 1 ? query : 0)) * mask.keys;
}

const float* AttentionMasks::Added(int64_t slice, int64_t query, Keys keys, float* scratch) const {
  const float* causal =
      problem_.causal ? causal_.data() + (problem_.q.length - 1 - query) + keys.begin : nullptr;
  if (problem_.mask.added == nullptr) return causal;
  const float* added = problem_.mask.added + Offset(slice, query);
  if (problem_.mask.keys == 1) {
    std::fill_n(scratch, keys.size(), *added);
    added = scratch;
  } else {
    added += keys.begin;
  }
  if (causal == nullptr) return added;
  std::transform(added, added + keys.size(), causal, scratch, std::plus<>());
  return scratch;
}

void AttentionMasks::Fill(int64_t slice, int64_t query, Keys keys, float value, float* row) const {
  if (problem_.mask.allowed == nullptr) return;
  const uint8_t* allowed = problem_.mask.allowed + Offset(slice, query);
  if (problem_.mask.keys == 1) {
    if (*allowed == 0) std::fill_n(row, keys.size(), value);
    return;
  }
  AtLevel(machine_.vector_level, [=] {
    std::transform(row, row + keys.size(), allowed + keys.begin, row,
                   [=](float score, uint8_t flag) { return flag != 0 ? score : value; });
  });
}

void AttentionMasks::Measure(int64_t slice, int64_t tile, float* scratch) {
  const Keys all{0, problem_.k.length};
  float* nearest = scratch + all.end;
  float* filled = nearest + all.end;
  std::fill_n(nearest, all.end, -INFINITY);
  const bool alike = !problem_.causal && problem_.mask.queries == 1;
  const int64_t end = alike ? 1 : std::min(problem_.q.length, (tile + 1) * kTileQueries);
  for (int64_t query = tile * kTileQueries; query < end; ++query) {
    const float* bias = Added(slice, query, all, scratch);
    if (problem_.mask.allowed != nullptr) {
      std::fill_n(filled, all.end, 0);
      Fill(slice, query, all, problem_.masked_score, filled);
      if (bias != nullptr) std::transform(bias, bias + all.end, filled, filled, std::plus<>());
      bias = filled;
    }
    AttentionLoopsOf(machine_.vector_level).approach(nearest, bias, all.end);
  }
  for (int64_t block = 0; block < blocks_; ++block) {
    nearest_[(slice * tiles_ + tile) * blocks_ + block] = *std::max_element(
        nearest + block * kBlockKeys, nearest + std::min(all.end, (block + 1) * kBlockKeys));
  }
}

void AttentionMasks::FindRuns(int64_t slice, int64_t tile, float bound,
                              std::vector<Keys>* runs) const {
  runs->clear();
  // Two scores differ by at most twice the bound. The rest covers rounding, and leaves a weight
  // of exp(-128).
  const float floor = -(4 * bound + 128);
  for (int64_t block = 0; tiles_ > 0 && block < blocks_; ++block) {
    if (nearest_[(slice * tiles_ + tile % tiles_) * blocks_ + block] < floor) continue;
    const Keys keys{block * kBlockKeys, std::min(problem_.k.length, (block + 1) * kBlockKeys)};
    if (runs->empty() || keys.begin - runs->back().end >= kLeastHole) runs->push_back(keys);
    runs->back().end = keys.end;
  }
  if (runs->empty()) runs->push_back({0, problem_.k.length});
}

}  // namespace paddle_ext::cpu
