// What the step's kernels share: above all, how a block finds its part of a parameter.
#pragma once

#include <limits>

#include "kernels/gpu/launch.cuh"
#include "kernels/gpu/optim/plan.h"

namespace paddle_ext::gpu {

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

// State that only decays would otherwise stop at a few denormal units, and never reach the zero
// that it does on the CPU.
__device__ inline float FlushDenormal(float value) {
  return fabsf(value) < std::numeric_limits<float>::min() ? 0 : value;
}

}  // namespace paddle_ext::gpu
