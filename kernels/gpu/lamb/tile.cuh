// What the step's kernels share: above all, how a block finds its part of a parameter.
#pragma once

#include <limits>

#include "kernels/gpu/lamb/plan.h"
#include "kernels/gpu/launch.cuh"

namespace paddle_ext::gpu {

struct LambTile {
  int position;  // of the parameter in the layout
  lamb::Param param;
  int64_t begin;   // in its group's buffers
  int64_t offset;  // in the parameter
  int size;
};

__device__ inline LambTile FindTile(const LambPlan& plan, Extent extent) {
  const TilePlace place = plan.TilingOf(extent).Find(BlockIndex());
  const lamb::Param param = plan.params[place.tensor];
  const lamb::Range range = plan.RangeOf(param, extent);
  const int64_t begin = range.begin + place.offset;
  return {place.tensor, param, begin, begin - param.elements.begin,
          TileSize(range.end - range.begin, place.offset)};
}

__device__ inline bool HasLocalGrad(const LambPlan& plan, const lamb::Param& param) {
  return plan.accumulating() ? plan.accumulated_any[param.index] : param.grad != nullptr;
}

__device__ inline bool SkipRequested(const LambPlan& plan) {
  return plan.skip_update != nullptr && *plan.skip_update;
}

// The gradient of this call.
__device__ inline Span OwnGrad(const LambPlan& plan, const lamb::Param& param) {
  return {const_cast<void*>(param.grad), param.elements.end - param.elements.begin,
          plan.GroupOf(param).grads.element};
}

// The gradient that the step uses.
__device__ inline Span StepGrad(const LambPlan& plan, const lamb::Param& param) {
  if (!plan.accumulating() && param.grad != nullptr) return OwnGrad(plan, param);
  const lamb::GroupBuffers& group = plan.GroupOf(param);
  const Span flat = plan.accumulating() ? group.accumulated : group.grads;
  return {static_cast<char*>(flat.data) + param.elements.begin * SizeOf(flat.element),
          param.elements.end - param.elements.begin, flat.element};
}

// State that only decays would otherwise stop at a few denormal units, and never reach the zero
// that it does on the CPU.
__device__ inline float FlushDenormal(float value) {
  return fabsf(value) < std::numeric_limits<float>::min() ? 0 : value;
}

}  // namespace paddle_ext::gpu
