// A lamb::Problem as the kernels take it: plain data, with its tables in the workspace.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/gpu/lamb/alarm.h"
#include "kernels/gpu/tiles.h"
#include "kernels/gpu/workspace.h"
#include "kernels/lamb/step.h"

namespace paddle_ext::gpu {

// Which elements of each parameter a launch covers.
enum class Extent : uint8_t { kWhole, kShard };

struct SquaredNorms {
  double weight;
  double direction;
};

// What a step decides for one parameter.
struct ParamStep {
  bool taken;         // it has a gradient on some rank, and the step is not skipped
  float correction1;  // 1 / (1 - beta1_pow)
  float correction2;  // 1 / sqrt(1 - beta2_pow)
  float size;         // the learning rate times the trust ratio
};

struct LambPlan {
  // As in the problem.
  lamb::Options options;
  int64_t nranks;
  int64_t nshards;
  lamb::MeasureLayout measure_layout;
  uint64_t settings_hash;
  std::array<lamb::GroupBuffers, 2> groups;
  float* beta1_pow;
  float* beta2_pow;
  bool shared_beta_pow;
  int64_t* step;
  const float* learning_rate;
  const float* loss_scale;
  bool* found_inf;
  bool* accumulated_any;
  const bool* skip_update;
  float* grad_norm;
  int64_t* skipped_steps;

  LambAlarm::Words* alarm;
  int param_count;
  int split_count;  // in a partitioned model, all of its parameters

  // Uploaded, and like `steps` in layout order.
  const lamb::Param* params;
  const int* norm_slots;  // into `norms`, where the split parameters come first
  Tiling whole_tiling;
  Tiling shard_tiling;

  // Written by one kernel for the next.
  double* tile_squares;
  double* measures;
  float* local_clip_factor;
  float* grad_scale;
  ParamStep* steps;
  SquaredNorms* tile_norms;
  SquaredNorms* norms;

  constexpr bool accumulating() const { return options.accumulation_steps > 1; }
  // Whether no other rank adds to the measures.
  constexpr bool alone() const { return nranks == 1 && !measure_layout.partition.is_cut(); }
  constexpr bool clips_before_reduce() const {
    return options.max_grad_norm > 0 && !options.clip_after_reduce;
  }
  constexpr const Tiling& TilingOf(Extent extent) const {
    return extent == Extent::kWhole ? whole_tiling : shard_tiling;
  }
  constexpr const lamb::GroupBuffers& GroupOf(const lamb::Param& param) const {
    return groups[param.half ? 1 : 0];
  }
  // May end before it begins, when the shard has none of the parameter.
  constexpr lamb::Range RangeOf(const lamb::Param& param, Extent extent) const {
    const lamb::Range all = param.elements;
    const lamb::Range bounds = extent == Extent::kWhole ? all : GroupOf(param).shard;
    return {all.begin > bounds.begin ? all.begin : bounds.begin,
            all.end < bounds.end ? all.end : bounds.end};
  }
};

// The tables are staged in `workspace`, not yet uploaded.
LambPlan PlanLamb(const lamb::Problem& problem, LambAlarm::Words* alarm, Workspace* workspace);

}  // namespace paddle_ext::gpu
