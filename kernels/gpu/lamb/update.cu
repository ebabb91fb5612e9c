// The trust ratio needs a whole parameter's norms, so the update takes two passes. The second
// computes the direction again: keeping it would move as many bytes, and need as many more.
#include <limits>
#include <type_traits>

#include "kernels/gpu/block_sum.cuh"
#include "kernels/gpu/lamb/launches.h"
#include "kernels/gpu/lamb/tile.cuh"
#include "kernels/gpu/packs.cuh"

namespace paddle_ext::gpu {
namespace {

// One tile's state, and its parameter's coefficients.
struct State {
  float* master;
  float* moment1;
  float* moment2;
  int size;
  ParamStep step;
  float epsilon;
  float decay;

  __device__ float Direction(float m, float v, float w) const {
    return m * step.correction1 / (sqrtf(v) * step.correction2 + epsilon) + decay * w;
  }
};

__device__ State StateOf(const LambPlan& plan, const LambTile& tile) {
  const lamb::GroupBuffers& group = plan.GroupOf(tile.param);
  const int64_t in_shard = tile.begin - group.shard.begin;
  return {group.masters + tile.begin, group.moment1 + in_shard, group.moment2 + in_shard, tile.size,
          plan.steps[tile.position],
          // With an epsilon of 0, an element that never had a gradient would become 0 / 0.
          fmaxf(plan.options.epsilon, std::numeric_limits<float>::min()), tile.param.decay};
}

// A weight that is not its master's rounding was set since the last step, and wins. Returns whether
// any was.
template <typename Weight, typename Pack>
__device__ bool AdoptSetWeights(const Pack& weights, Pack* masters) {
  bool any = false;
  for (size_t i = 0; i < weights.size(); ++i) {
    const bool set = Widen(Narrow<Weight>((*masters)[i])) != weights[i];
    if (set) (*masters)[i] = weights[i];
    any = any || set;
  }
  return any;
}

// Returns the calling thread's share of the norms.
template <typename Grad, typename Weight>
__device__ SquaredNorms UpdateTileMoments(const LambPlan& plan, const State& state,
                                          const Grad* grad, const Weight* weight) {
  const float beta1 = plan.options.beta1;
  const float beta2 = plan.options.beta2;
  const float grad_scale = *plan.grad_scale;
  float weight_squares = 0;
  float direction_squares = 0;
  const auto update = [&](auto cursor) {
    const auto grads = cursor.Load(grad);
    auto m = cursor.Load(state.moment1);
    auto v = cursor.Load(state.moment2);
    auto w = cursor.Load(state.master);  // NOLINT(misc-const-correctness): a half may replace it
    auto measured = w;                   // NOLINT(misc-const-correctness)
    if constexpr (kIsHalf<Weight>) {
      measured = cursor.Load(weight);
      if (AdoptSetWeights<Weight>(measured, &w)) cursor.Store(state.master, w);
      if (plan.options.use_master_norm) measured = w;
    }
    for (size_t i = 0; i < grads.size(); ++i) {
      const float g = grads[i] * grad_scale;
      m[i] = FlushDenormal(beta1 * m[i] + (1 - beta1) * g);
      v[i] = FlushDenormal(beta2 * v[i] + (1 - beta2) * g * g);
      const float u = state.Direction(m[i], v[i], w[i]);
      weight_squares += measured[i] * measured[i];
      direction_squares += u * u;
    }
    cursor.Store(state.moment1, m);
    cursor.Store(state.moment2, v);
  };
  ForEachPack(state.size, update, grad, weight, state.master, state.moment1, state.moment2);
  return {weight_squares, direction_squares};
}

template <typename Weight>
__device__ void UpdateTileWeights(const State& state, Weight* weight) {
  const auto update = [&](auto cursor) {
    const auto m = cursor.Load(state.moment1);
    const auto v = cursor.Load(state.moment2);
    auto w = cursor.Load(state.master);
    for (size_t i = 0; i < w.size(); ++i) {
      w[i] -= state.step.size * state.Direction(m[i], v[i], w[i]);
    }
    cursor.Store(state.master, w);
    if constexpr (kIsHalf<Weight>) cursor.Store(weight, w);
  };
  ForEachPack(state.size, update, weight, state.master, state.moment1, state.moment2);
}

__global__ void __launch_bounds__(kThreads) MomentsKernel(const __grid_constant__ LambPlan plan) {
  const LambTile tile = FindTile(plan, Extent::kShard);
  const State state = StateOf(plan, tile);
  if (!state.step.taken) return;
  const Span grad = StepGrad(plan, tile.param);
  SquaredNorms own{};
  VisitFloats(plan.GroupOf(tile.param).weights, tile.begin, [&](const auto* weight) {
    // A gradient has its weight's type, unless it was accumulated in float32.
    if (grad.element == Element::kFloat32) {
      own = UpdateTileMoments(plan, state, static_cast<float*>(grad.data) + tile.offset, weight);
    } else {
      own = UpdateTileMoments(plan, state, static_cast<decltype(weight)>(grad.data) + tile.offset,
                              weight);
    }
  });
  const auto total = BlockSum<2>({own.weight, own.direction});
  if (ThreadIndex() == 0) plan.tile_norms[BlockIndex()] = {total[0], total[1]};
}

__global__ void __launch_bounds__(kThreads) WeightsKernel(const __grid_constant__ LambPlan plan) {
  const LambTile tile = FindTile(plan, Extent::kShard);
  const State state = StateOf(plan, tile);
  if (!state.step.taken) return;
  VisitFloats(plan.GroupOf(tile.param).weights, tile.begin,
              [&](auto* weight) { UpdateTileWeights(state, weight); });
}

}  // namespace

void UpdateMoments(const LambPlan& plan, Stream stream) {
  Launch(MomentsKernel, plan.shard_tiling.tiles, stream, plan);
}

void UpdateWeights(const LambPlan& plan, Stream stream) {
  Launch(WeightsKernel, plan.shard_tiling.tiles, stream, plan);
}

}  // namespace paddle_ext::gpu
