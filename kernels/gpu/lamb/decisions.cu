// Roots and quotients in float64 are taken here, not in every tile: most GPUs are slow at them.
#include <cuda/atomic>
#include <limits>

#include "kernels/gpu/block_sum.cuh"
#include "kernels/gpu/lamb/alarm.h"
#include "kernels/gpu/lamb/launches.h"
#include "kernels/gpu/lamb/tile.cuh"
#include "kernels/gpu/packs.cuh"

namespace paddle_ext::gpu {
namespace {

// Relaxed: the word is the whole message.
template <typename Word>
__device__ void TellHost(Word* word, Word value) {
  cuda::atomic_ref<Word, cuda::thread_scope_system>(*word).store(value, cuda::memory_order_relaxed);
}

// Zero when both are usable.
__device__ uint64_t ComplaintAboutScalars(const LambPlan& plan) {
  const float rate = *plan.learning_rate;
  const float scale = *plan.loss_scale;
  if (!isfinite(rate)) {
    return LambAlarm::Encode(LambAlarm::Cause::kLearningRate, __float_as_uint(rate));
  }
  if (!isfinite(scale) || scale <= 0) {
    return LambAlarm::Encode(LambAlarm::Cause::kLossScale, __float_as_uint(scale));
  }
  return 0;
}

// Undoes a division by the number of ranks that each rank has made already.
__device__ double RankFactor(const LambPlan& plan) {
  return plan.options.grad_scaled_by_nranks ? static_cast<double>(plan.nranks) : 1.0;
}

__device__ double LocalClipFactor(const LambPlan& plan, double squares) {
  if (!isfinite(squares) || ComplaintAboutScalars(plan) != 0) return 1;
  const double limit = double{*plan.loss_scale} * plan.options.max_grad_norm;
  return fmin(1.0, limit / (RankFactor(plan) * sqrt(squares) + 1e-6));
}

// Of the calling thread's tiles.
__device__ double SumTileSquares(const LambPlan& plan, Extent extent) {
  double sum = 0;
  for (int tile = ThreadIndex(); tile < plan.TilingOf(extent).tiles; tile += kThreads) {
    sum += plan.tile_squares[tile];
  }
  return sum;
}

// Of the calling thread's parameters.
__device__ double HashWeights(const LambPlan& plan) {
  double sum = 0;
  for (int position = ThreadIndex(); position < plan.param_count; position += kThreads) {
    const lamb::Param& param = plan.params[position];
    const void* values = plan.GroupOf(param).weights.data;
    sum += lamb::HashSample(param.index, param.elements, [&](int64_t at) -> uint64_t {
      return param.half ? static_cast<const uint16_t*>(values)[at]
                        : static_cast<const uint32_t*>(values)[at];
    });
  }
  return sum;
}

// Leaves zeros for the parts and parameters that other ranks hold.
__device__ void ClearSums(const LambPlan& plan) {
  for (int i = ThreadIndex(); i < plan.measure_layout.size(); i += kThreads) plan.measures[i] = 0;
  for (int slot = ThreadIndex(); slot < plan.split_count; slot += kThreads) plan.norms[slot] = {};
  __syncthreads();  // other threads write this rank's own
}

// By one block, every thread of which gets the answer.
__device__ bool AnyParamDiffers(const LambPlan& plan) {
  const lamb::Marks marks = plan.measure_layout.MarksIn(plan.measures);
  bool differs = false;
  for (int i = ThreadIndex(); i < plan.measure_layout.marked_params(); i += kThreads) {
    differs |= marks.ParamDiffers(i);
  }
  return __syncthreads_or(differs) != 0;
}

// Raises the alarm if they do not, unless this rank has a complaint that says more.
__device__ bool RanksAgree(const LambPlan& plan, bool param_differs) {
  if (plan.alone()) return true;
  const lamb::Difference difference =
      plan.measure_layout.MarksIn(plan.measures).Compare(param_differs);
  if (difference == lamb::Difference::kNone) return true;
  if (ComplaintAboutScalars(plan) == 0) {
    TellHost(&plan.alarm->complaint,
             LambAlarm::Encode(LambAlarm::Cause::kRanksDiffer, static_cast<uint32_t>(difference)));
  }
  return false;
}

// Returns whether the step is taken.
__device__ bool JudgeGrads(const LambPlan& plan, bool param_differs) {
  // Each shard was counted once for every rank that holds it.
  const double squares =
      plan.measures[0] * static_cast<double>(plan.nshards) / static_cast<double>(plan.nranks);
  double scale = RankFactor(plan) / *plan.loss_scale;
  double norm = scale * sqrt(squares);
  if (!RanksAgree(plan, param_differs)) norm = std::numeric_limits<double>::infinity();
  if (plan.options.phase == lamb::Phase::kUpdate && isfinite(norm)) norm = *plan.grad_norm;
  if (plan.options.max_grad_norm > 0 && plan.options.clip_after_reduce) {
    scale *= fmin(1.0, plan.options.max_grad_norm / (norm + 1e-6));
  } else if (plan.clips_before_reduce() && plan.nranks == 1) {
    scale *= LocalClipFactor(plan, squares);
  }
  const bool taken = isfinite(norm);
  *plan.grad_scale = static_cast<float>(scale);
  *plan.found_inf = !taken;
  if (plan.grad_norm != nullptr) *plan.grad_norm = static_cast<float>(norm);
  if (plan.options.phase == lamb::Phase::kMeasure) return false;
  if (plan.skipped_steps != nullptr) {
    plan.skipped_steps[0] += taken ? 0 : 1;
    plan.skipped_steps[1] = taken ? 0 : plan.skipped_steps[1] + 1;
    TellHost(&plan.alarm->skipped_in_a_row, plan.skipped_steps[1]);
  }
  if (taken) ++*plan.step;
  return taken;
}

__device__ void AdvanceBetaPowers(const LambPlan& plan, int64_t index) {
  plan.beta1_pow[index] = FlushDenormal(plan.beta1_pow[index] * plan.options.beta1);
  plan.beta2_pow[index] = FlushDenormal(plan.beta2_pow[index] * plan.options.beta2);
}

// By one block. Thread 0 must have written measures[0], if this launch did.
__device__ void Decide(const LambPlan& plan) {
  const bool param_differs = AnyParamDiffers(plan);
  const bool taken = __syncthreads_or(ThreadIndex() == 0 && JudgeGrads(plan, param_differs)) != 0;
  for (int position = ThreadIndex(); position < plan.param_count; position += kThreads) {
    const int64_t index = plan.params[position].index;
    const int64_t power = plan.shared_beta_pow ? 0 : index;
    const bool updated =
        taken && plan.measures[plan.measure_layout.HasGrad(plan.params[position])] > 0;
    plan.steps[position] = {updated, 1 / (1 - plan.beta1_pow[power]),
                            1 / sqrtf(1 - plan.beta2_pow[power]), 0};
    if (updated && !plan.shared_beta_pow) AdvanceBetaPowers(plan, index);
  }
  __syncthreads();  // every thread has read the shared powers
  if (ThreadIndex() == 0 && taken && plan.shared_beta_pow) AdvanceBetaPowers(plan, 0);
}

__device__ void SizeStep(const LambPlan& plan, int position, SquaredNorms norms) {
  const double trust_ratio =
      norms.weight > 0 && norms.direction > 0 ? sqrt(norms.weight / norms.direction) : 1;
  plan.steps[position].size =
      static_cast<float>(trust_ratio * *plan.learning_rate * plan.params[position].rate);
}

__global__ void __launch_bounds__(kThreads) LocalClipKernel(const __grid_constant__ LambPlan plan) {
  const double squares = BlockSum<1>({SumTileSquares(plan, Extent::kWhole)})[0];
  if (ThreadIndex() == 0) {
    *plan.local_clip_factor = static_cast<float>(LocalClipFactor(plan, squares));
  }
}

// These two run as one block. Unless it is told so, ptxas spills to fit more.
__global__ void __launch_bounds__(kThreads, 1)
    MeasureKernel(const __grid_constant__ LambPlan plan) {
  if (plan.measure_layout.partition.is_cut()) ClearSums(plan);
  const lamb::Marks marks = plan.measure_layout.MarksIn(plan.measures);
  const bool measured = plan.options.phase != lamb::Phase::kUpdate;
  const auto [squares, weights] = BlockSum<2>(
      {measured ? SumTileSquares(plan, Extent::kShard) : 0, plan.alone() ? 0 : HashWeights(plan)});
  if (ThreadIndex() == 0) {
    const uint64_t complaint = ComplaintAboutScalars(plan);
    if (complaint != 0) TellHost(&plan.alarm->complaint, complaint);
    // The sum over ranks takes an infinity to all of them.
    const bool refused = complaint != 0 || SkipRequested(plan);
    plan.measures[0] = refused ? std::numeric_limits<double>::infinity() : squares;
    const uint64_t settings =
        lamb::Hash(lamb::Hash(plan.settings_hash, *plan.step), __float_as_uint(*plan.loss_scale));
    marks.Write(plan.measure_layout.partition.part, !isfinite(*plan.learning_rate),
                __float_as_uint(*plan.learning_rate), settings, weights);
  }
  for (int position = ThreadIndex(); position < plan.param_count; position += kThreads) {
    const lamb::Param& param = plan.params[position];
    plan.measures[plan.measure_layout.HasGrad(param)] = HasLocalGrad(plan, param) ? 1 : 0;
    if (plan.measure_layout.partition.is_cut()) {
      marks.WriteParam(param.model_index, param.settings_hash);
    }
  }
  if (plan.alone()) Decide(plan);
}

__global__ void __launch_bounds__(kThreads, 1) DecideKernel(const __grid_constant__ LambPlan plan) {
  Decide(plan);
}

// One block for each parameter.
__global__ void __launch_bounds__(kThreads) NormsKernel(const __grid_constant__ LambPlan plan) {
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
__global__ void __launch_bounds__(kThreads) SplitKernel(const __grid_constant__ LambPlan plan) {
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

void ChooseLocalClip(const LambPlan& plan, Stream stream) {
  Launch(LocalClipKernel, 1, stream, plan);
}

void MeasureShard(const LambPlan& plan, Stream stream) { Launch(MeasureKernel, 1, stream, plan); }

void DecideStep(const LambPlan& plan, Stream stream) { Launch(DecideKernel, 1, stream, plan); }

void SumNorms(const LambPlan& plan, Stream stream) {
  Launch(NormsKernel, plan.param_count, stream, plan);
}

void SizeSplitSteps(const LambPlan& plan, Stream stream) { Launch(SplitKernel, 1, stream, plan); }

}  // namespace paddle_ext::gpu
