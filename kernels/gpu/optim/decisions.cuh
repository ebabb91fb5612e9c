// From partial sums to the few numbers that the next pass needs. Roots and quotients in float64 are
// taken here, not in every tile: most GPUs are slow at them.
#pragma once

#include <cuda/atomic>
#include <limits>

#include "kernels/gpu/optim/plan.cuh"
#include "kernels/gpu/packs.cuh"
#include "kernels/gpu/team.cuh"
#include "kernels/optim/decisions.h"

namespace paddle_ext::gpu {
namespace {  // NOLINT(misc-anonymous-namespace-in-header): only backend.cu includes this

using optim::SquaredNorms;

// Relaxed: the word is the whole message.
template <typename Word>
__device__ void TellHost(Word* word, Word value) {
  cuda::atomic_ref<Word, cuda::thread_scope_system>(*word).store(value, cuda::memory_order_relaxed);
}

// Returns whether there is a complaint.
__device__ bool Complain(const StepPlan& plan, optim::Complaint complaint) {
  if (complaint) TellHost(&plan.status->complaint, BitCast<uint64_t>(complaint));
  return static_cast<bool>(complaint);
}

// Of the calling thread's tiles.
__device__ double SumTileSquares(const StepPlan& plan, Extent extent) {
  double sum = 0;
  for (int tile = ThreadIndex(); tile < plan.TilingOf(extent).tiles; tile += kThreads) {
    sum += plan.tile_squares[tile];
  }
  return sum;
}

__device__ double SumOwnSquares(const StepPlan& plan, int position) {
  const int* first = plan.shard_tiling.first;
  double sum = 0;
  for (int tile = first[position]; tile < first[position + 1]; ++tile)
    sum += plan.tile_squares[tile];
  return sum;
}

// Of the calling thread's parameters.
__device__ double HashWeights(const StepPlan& plan) {
  double sum = 0;
  for (int position = ThreadIndex(); position < plan.param_count; position += kThreads) {
    sum += HashWeight(plan, plan.params[position]);
  }
  return sum;
}

// Leaves zeros for the parts and parameters that other ranks hold.
__device__ void ClearSums(const StepPlan& plan) {
  for (int i = ThreadIndex(); i < plan.measure_layout.size(); i += kThreads) plan.measures[i] = 0;
  for (int slot = ThreadIndex(); slot < plan.split_count; slot += kThreads) plan.norms[slot] = {};
  __syncthreads();  // other threads write this rank's own
}

// By one block, every thread of which gets the answer.
__device__ bool AnyParamDiffers(const StepPlan& plan) {
  const optim::Marks marks = plan.measure_layout.MarksIn(plan.measures);
  bool differs = false;
  for (int i = ThreadIndex(); i < plan.measure_layout.marked_params(); i += kThreads) {
    differs |= marks.ParamDiffers(i);
  }
  return __syncthreads_or(differs) != 0;
}

// Complains if they do not, unless this rank has a complaint that says more.
__device__ bool RanksAgree(const StepPlan& plan, bool param_differs) {
  if (plan.alone()) return true;
  const optim::Fault fault = plan.measure_layout.MarksIn(plan.measures).Compare(param_differs);
  if (!CheckScalars(plan)) Complain(plan, {fault});
  return fault == optim::Fault::kNone;
}

// Returns whether the step is taken.
__device__ bool JudgeGrads(const StepPlan& plan, bool param_differs) {
  const bool agree = RanksAgree(plan, param_differs);
  *plan.grad_scales =
      ChooseGradScales(plan, agree ? plan.measures[0] : std::numeric_limits<double>::infinity());
  if (plan.options.phase == optim::Phase::kMeasure) return false;
  CountStep(plan);
  if (plan.skipped_steps != nullptr)
    TellHost(&plan.status->skipped_in_a_row, plan.skipped_steps[1]);
  return !*plan.found_inf;
}

// From measures to found_inf, grad_scales and steps. Advances the beta powers and the counters.
// By one block. Thread 0 must have written measures[0], if this launch did.
__device__ void Decide(const StepPlan& plan) {
  const bool param_differs = AnyParamDiffers(plan);
  const bool taken = __syncthreads_or(ThreadIndex() == 0 && JudgeGrads(plan, param_differs)) != 0;
  for (int position = ThreadIndex(); position < plan.param_count; position += kThreads) {
    const optim::Param& param = plan.params[position];
    const bool updated = taken && plan.measures[plan.measure_layout.HasGrad(param)] > 0;
    const float scale =
        GradScaleOf(plan, param, *plan.grad_scales, plan.measure_layout, plan.measures);
    // A rule that needs norms gets its size when they are known.
    plan.steps[position] = {updated, MomentsOf(plan, param, scale), StepSizeOf(plan, param, {})};
    if (updated && !plan.shared_beta_pow) AdvanceBetaPowers(plan, param);
  }
  __syncthreads();  // every thread has read the shared powers
  if (ThreadIndex() == 0 && taken && plan.shared_beta_pow) AdvanceBetaPowers(plan, plan.params[0]);
}

__device__ void SizeStep(const StepPlan& plan, int position, SquaredNorms norms) {
  plan.steps[position].size = StepSizeOf(plan, plan.params[position], norms);
}

__global__ void __launch_bounds__(kThreads) LocalClipKernel(const __grid_constant__ StepPlan plan) {
  const double squares = BlockSum<1>({SumTileSquares(plan, Extent::kWhole)})[0];
  if (ThreadIndex() == 0) {
    *plan.local_clip_factor = static_cast<float>(LocalClipFactor(plan, squares));
  }
}

// These two run as one block. Unless it is told so, ptxas spills to fit more.
__global__ void __launch_bounds__(kThreads, 1)
    MeasureKernel(const __grid_constant__ StepPlan plan) {
  if (plan.partition.is_cut()) ClearSums(plan);
  const optim::Marks marks = plan.measure_layout.MarksIn(plan.measures);
  const bool measured = plan.measures_grads();
  const auto [squares, weights] = BlockSum<2>(
      {measured ? SumTileSquares(plan, Extent::kShard) : 0, plan.alone() ? 0 : HashWeights(plan)});
  if (ThreadIndex() == 0) {
    // The sum over ranks takes an infinity to all of them.
    const bool refused = Complain(plan, CheckScalars(plan)) || plan.SkipRequested();
    plan.measures[0] = refused ? std::numeric_limits<double>::infinity() : squares;
    WriteMarks(plan, weights, marks);
  }
  for (int position = ThreadIndex(); position < plan.param_count; position += kThreads) {
    const optim::Param& param = plan.params[position];
    plan.measures[plan.measure_layout.HasGrad(param)] = plan.HasLocalGrad(param) ? 1 : 0;
    if (plan.clips_each_tensor()) {
      plan.measures[plan.measure_layout.Squares(param)] = SumOwnSquares(plan, position);
    }
    if (plan.partition.is_cut()) {
      marks.WriteParam(param.model_index, param.settings_hash);
    }
  }
  if (plan.alone()) Decide(plan);
}

__global__ void __launch_bounds__(kThreads, 1) DecideKernel(const __grid_constant__ StepPlan plan) {
  Decide(plan);
}

// From tile_norms to norms, and to the step sizes of parameters that are not split. One block for
// each parameter.
__global__ void __launch_bounds__(kThreads) NormsKernel(const __grid_constant__ StepPlan plan) {
  const int position = BlockIndex();
  const int begin = plan.shard_tiling.first[position];
  const int end = plan.steps[position].taken ? plan.shard_tiling.first[position + 1] : begin;
  SquaredNorms own{};
  for (int tile = begin + ThreadIndex(); tile < end; tile += kThreads) {
    own.weight += plan.tile_norms[tile].weight;
    own.direction += plan.tile_norms[tile].direction;
  }
  const auto total = BlockSum<2>({own.weight, own.direction});
  if (ThreadIndex() != 0) return;
  const int slot = plan.norm_slots[position];
  plan.norms[slot] = {total[0], total[1]};
  if (slot >= plan.split_count) SizeStep(plan, position, {total[0], total[1]});
}

// What a failed collective leaves. A NaN that comes from a weight has other bits, as it was a
// float.
__device__ bool IsSpoiled(double value) { return BitCast<uint64_t>(value) == ~uint64_t{0}; }

// Without the norms no weight moves. NaN weights would be as loud, but the shard has no other copy.
__global__ void __launch_bounds__(kThreads) SplitKernel(const __grid_constant__ StepPlan plan) {
  bool spoiled = false;
  for (int slot = ThreadIndex(); slot < plan.split_count; slot += kThreads) {
    spoiled |= IsSpoiled(plan.norms[slot].weight) || IsSpoiled(plan.norms[slot].direction);
  }
  const bool failed = __syncthreads_or(spoiled) != 0;
  if (failed && ThreadIndex() == 0) *plan.found_inf = true;
  for (int position = ThreadIndex(); position < plan.param_count; position += kThreads) {
    const int slot = plan.norm_slots[position];
    if (failed) {
      plan.steps[position].taken = false;
    } else if (slot < plan.split_count) {
      SizeStep(plan, position, plan.norms[slot]);
    }
  }
}

}  // namespace
}  // namespace paddle_ext::gpu
