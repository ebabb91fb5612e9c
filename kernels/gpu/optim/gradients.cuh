// The step's passes over the gradients.
#pragma once

#include <limits>

#include "kernels/gpu/optim/plan.cuh"
#include "kernels/gpu/packs.cuh"
#include "kernels/gpu/team.cuh"

namespace paddle_ext::gpu {
namespace {  // NOLINT(misc-anonymous-namespace-in-header): only backend.cu includes this

template <typename To, typename From>
__device__ void AddTile(To* to, const From* from, int size) {
  const auto add = [&](auto cursor) {
    auto sums = cursor.Load(to);
    const auto values = cursor.Load(from);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += values[i];
    cursor.Store(to, sums);
  };
  ForEachPack(size, add, to, from);
}

__global__ void __launch_bounds__(kThreads)
    AccumulateKernel(const __grid_constant__ StepPlan plan, bool replace) {
  const StepTile tile = FindTile(plan, Extent::kWhole);
  const bool has_grad = tile.param.grad != nullptr;
  VisitFloats(plan.StepGrad(tile.param), tile.offset, [&](auto* total) {
    if (has_grad) {
      VisitFloats(plan.OwnGrad(tile.param), tile.offset, [&](const auto* grad) {
        replace ? ScaleTile(total, grad, tile.size, 1) : AddTile(total, grad, tile.size);
      });
    } else if (replace) {
      FillTile(total, tile.size, 0);
    }

    // This thread is the one that wrote the parameter's first element.
    if (ThreadIndex() != 0 || tile.offset != 0) return;
    bool& any = plan.accumulated_any[tile.param.index];
    any = (any && !replace) || has_grad;
    if (tile.position != 0) return;
    if (plan.SkipRequested()) {  // remembered until the last call the way an overflow is
      Cursor<1>{0}.Fill(total, std::numeric_limits<float>::infinity());
      any = true;
    }
    *plan.found_inf = false;
  });
}

// Of the calling thread's elements. Infinite or NaN only if one of them is.
template <typename T>
__device__ double SumSquares(const T* values, int size) {
  const auto sum_scaled = [&](float factor) {
    float sum = 0;
    const auto add = [&](auto cursor) {
      for (const float value : cursor.Load(values)) sum += (value * factor) * (value * factor);
    };
    ForEachPack<shapes::kSquarePacks>(size, add, values);
    return sum;
  };
  // Squares overflow from 2e19 up. Scaled down by this much, no finite tile's can.
  const float sum = sum_scaled(1);
  return isinf(sum) ? sum_scaled(0x1p-80F) * 0x1p160 : sum;
}

// Writes tile_squares. Unless it is told how many blocks are enough, ptxas spills to fit more.
__global__ void __launch_bounds__(kThreads, 4)
    SquareKernel(const __grid_constant__ StepPlan plan, Extent extent) {
  const StepTile tile = FindTile(plan, extent);
  const bool reduced = plan.nranks > 1 && extent == Extent::kShard;
  double squares = 0;
  if (reduced || plan.HasLocalGrad(tile.param)) {
    VisitFloats(plan.StepGrad(tile.param), tile.offset,
                [&](const auto* grad) { squares = SumSquares(grad, tile.size); });
  }
  const auto total = BlockSum<1>({squares});
  if (ThreadIndex() == 0) plan.tile_squares[BlockIndex()] = total[0] * plan.NormFactor(tile.param);
}

// Zeroes those that this rank lacks, and applies local_clip_factor if clipping comes first.
__global__ void __launch_bounds__(kThreads) PrepareKernel(const __grid_constant__ StepPlan plan) {
  const StepTile tile = FindTile(plan, Extent::kWhole);
  const float factor =
      plan.clips_before_reduce() && tile.param.clipped ? *plan.local_clip_factor : 1;
  VisitFloats(plan.StepGrad(tile.param), tile.offset, [&](auto* grad) {
    if (!plan.HasLocalGrad(tile.param)) {
      FillTile(grad, tile.size, 0);
    } else if (factor != 1) {
      ScaleTile(grad, grad, tile.size, factor);
    }
  });
}

}  // namespace
}  // namespace paddle_ext::gpu
