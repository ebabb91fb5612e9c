// Roots and quotients in float64 are taken here, not in every tile: most GPUs are slow at them.
#include <cuda/atomic>
#include <limits>

#include "kernels/gpu/block_sum.cuh"
#include "kernels/gpu/optim/alarm.h"
#include "kernels/gpu/optim/launches.h"
#include "kernels/gpu/optim/tile.cuh"
#include "kernels/gpu/packs.cuh"
#include "kernels/optim/decisions.h"

namespace paddle_ext::gpu {
namespace {

using optim::SquaredNorms;

// Relaxed: the word is the whole message.
template <typename Word>
__device__ void TellHost(Word* word, Word value) {
  cuda::atomic_ref<Word, cuda::thread_scope_system>(*word).store(value, cuda::memory_order_relaxed);
}

// Zero when both are usable.
__device__ uint64_t ComplaintAboutScalars(const StepPlan& plan) {
  if (!HasUsableRate(plan)) {
    return StepAlarm::Encode(StepAlarm::Cause::kLearningRate, __float_as_uint(*plan.learning_rate));
  }
  if (!HasUsableLossScale(plan)) {
    return StepAlarm::Encode(StepAlarm::Cause::kLossScale, __float_as_uint(*plan.loss_scale));
  }
  return 0;
}

// Of the calling thread's tiles.
__device__ double SumTileSquares(const StepPlan& plan, Extent extent) {
  double sum = 0;
  for (int tile = ThreadIndex(); tile < plan.TilingOf(extent).tiles; tile += kThreads) {
    sum += plan.tile_squares[tile];
  }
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

// Raises the alarm if they do not, unless this rank has a complaint that says more.
__device__ bool RanksAgree(const StepPlan& plan, bool param_differs) {
  if (plan.alone()) return true;
  const optim::Difference difference =
      plan.measure_layout.MarksIn(plan.measures).Compare(param_differs);
  if (difference == optim::Difference::kNone) return true;
  if (ComplaintAboutScalars(plan) == 0) {
    TellHost(&plan.alarm->complaint,
             StepAlarm::Encode(StepAlarm::Cause::kRanksDiffer, static_cast<uint32_t>(difference)));
  }
  return false;
}

// Returns whether the step is taken.
__device__ bool JudgeGrads(const StepPlan& plan, bool param_differs) {
  const bool agree = RanksAgree(plan, param_differs);
  *plan.grad_scale =
      ChooseGradScale(plan, agree ? plan.measures[0] : std::numeric_limits<double>::infinity());
  if (plan.options.phase == optim::Phase::kMeasure) return false;
  CountStep(plan);
  if (plan.skipped_steps != nullptr) TellHost(&plan.alarm->skipped_in_a_row, plan.skipped_steps[1]);
  return !*plan.found_inf;
}

__device__ void AdvanceBetaPowers(const StepPlan& plan, int64_t index) {
  plan.beta1_pow[index] = FlushDenormal(plan.beta1_pow[index] * plan.options.beta1);
  plan.beta2_pow[index] = FlushDenormal(plan.beta2_pow[index] * plan.options.beta2);
}

// By one block. Thread 0 must have written measures[0], if this launch did.
__device__ void Decide(const StepPlan& plan) {
  const bool param_differs = AnyParamDiffers(plan);
  const bool taken = __syncthreads_or(ThreadIndex() == 0 && JudgeGrads(plan, param_differs)) != 0;
  for (int position = ThreadIndex(); position < plan.param_count; position += kThreads) {
    const optim::Param& param = plan.params[position];
    const bool updated = taken && plan.measures[plan.measure_layout.HasGrad(param)] > 0;
    plan.steps[position] = {updated, CorrectionsOf(plan, param), 0};
    if (updated && !plan.shared_beta_pow) AdvanceBetaPowers(plan, param.index);
  }
  __syncthreads();  // every thread has read the shared powers
  if (ThreadIndex() == 0 && taken && plan.shared_beta_pow) AdvanceBetaPowers(plan, 0);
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
  const bool measured = plan.options.phase != optim::Phase::kUpdate;
  const auto [squares, weights] = BlockSum<2>(
      {measured ? SumTileSquares(plan, Extent::kShard) : 0, plan.alone() ? 0 : HashWeights(plan)});
  if (ThreadIndex() == 0) {
    const uint64_t complaint = ComplaintAboutScalars(plan);
    if (complaint != 0) TellHost(&plan.alarm->complaint, complaint);
    // The sum over ranks takes an infinity to all of them.
    const bool refused = complaint != 0 || plan.SkipRequested();
    plan.measures[0] = refused ? std::numeric_limits<double>::infinity() : squares;
    WriteMarks(plan, weights, marks);
  }
  for (int position = ThreadIndex(); position < plan.param_count; position += kThreads) {
    const optim::Param& param = plan.params[position];
    plan.measures[plan.measure_layout.HasGrad(param)] = plan.HasLocalGrad(param) ? 1 : 0;
    if (plan.partition.is_cut()) {
      marks.WriteParam(param.model_index, param.settings_hash);
    }
  }
  if (plan.alone()) Decide(plan);
}

__global__ void __launch_bounds__(kThreads, 1) DecideKernel(const __grid_constant__ StepPlan plan) {
  Decide(plan);
}

// One block for each parameter.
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

void ChooseLocalClip(const StepPlan& plan, Stream stream) {
  Launch(LocalClipKernel, 1, stream, plan);
}

void MeasureShard(const StepPlan& plan, Stream stream) { Launch(MeasureKernel, 1, stream, plan); }

void DecideStep(const StepPlan& plan, Stream stream) { Launch(DecideKernel, 1, stream, plan); }

void SumNorms(const StepPlan& plan, Stream stream) {
  Launch(NormsKernel, plan.param_count, stream, plan);
}

void SizeSplitSteps(const StepPlan& plan, Stream stream) { Launch(SplitKernel, 1, stream, plan); }

}  // namespace paddle_ext::gpu
