// An optim::Problem as the kernels take it: plain data, with its tables in the workspace.
#pragma once

#include <cstdint>

#include "kernels/gpu/launch.cuh"
#include "kernels/gpu/optim/backend.h"
#include "kernels/gpu/tiles.h"
#include "kernels/optim/decisions.h"

namespace paddle_ext::gpu {

// Which elements of each parameter a launch covers.
enum class Extent : uint8_t { kWhole, kShard };

// What a step decides for one parameter.
struct ParamStep {
  bool taken;  // it has a gradient on some rank, and the step is not skipped
  optim::Moments moments;
  float size;  // what the direction is multiplied by
};

struct StepPlan : optim::State {
  optim::MeasureLayout measure_layout;
  StepStatus::Words* status;
  int param_count;
  int split_count;  // in a partitioned model, all of its parameters

  // Uploaded, and like `steps` in layout order.
  const optim::Param* params;
  const int* norm_slots;  // into `norms`, where the split parameters come first
  Tiling whole_tiling;
  Tiling shard_tiling;

  // Written by one kernel for the next.
  double* tile_squares;
  double* measures;
  float* local_clip_factor;
  optim::GradScales* grad_scales;
  ParamStep* steps;
  optim::SquaredNorms* tile_norms;
  optim::SquaredNorms* norms;

  constexpr const Tiling& TilingOf(Extent extent) const {
    return extent == Extent::kWhole ? whole_tiling : shard_tiling;
  }
  // May end before it begins, when the shard has none of the parameter.
  constexpr optim::Range RangeOf(const optim::Param& param, Extent extent) const {
    const optim::Range all = param.elements;
    const optim::Range bounds = extent == Extent::kWhole ? all : GroupOf(param).shard;
    return {all.begin > bounds.begin ? all.begin : bounds.begin,
            all.end < bounds.end ? all.end : bounds.end};
  }
};

// A block's part of a parameter.
struct StepTile {
  int position;  // of the parameter in the layout
  optim::Param param;
  int64_t begin;   // in its group's buffers
  int64_t offset;  // in the parameter
  int size;
};

__device__ inline StepTile FindTile(const StepPlan& plan, Extent extent) {
  const TilePlace place = plan.TilingOf(extent).Find(BlockIndex());
  const optim::Param param = plan.params[place.tensor];
  const optim::Range range = plan.RangeOf(param, extent);
  const int64_t begin = range.begin + place.offset;
  return {place.tensor, param, begin, begin - param.elements.begin,
          TileSize(range.end - range.begin, place.offset)};
}

}  // namespace paddle_ext::gpu
