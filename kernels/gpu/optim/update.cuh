// If a step's size needs a whole parameter's norms, the update takes two passes. The second
// computes the direction again: keeping it would move as many bytes, and need as many more.
#pragma once

#include "kernels/gpu/optim/plan.cuh"
#include "kernels/gpu/packs.cuh"
#include "kernels/gpu/team.cuh"
#include "kernels/optim/decisions.h"

namespace paddle_ext::gpu {
namespace {  // NOLINT(misc-anonymous-namespace-in-header): only backend.cu includes this

using optim::SquaredNorms;

// One tile's state, and its parameter's coefficients.
struct TileState {
  float* master;
  float* moment1;
  float* moment2;
  float* moment2_max;
  int size;
  ParamStep step;

  template <typename Rule>
  __device__ float Direction(float m, float v, float w) const {
    return Rule::Direction(step.moments, m, v, w, [](float x) { return sqrtf(x); });
  }
};

__device__ TileState StateOf(const StepPlan& plan, const StepTile& tile) {
  const optim::GroupBuffers& group = plan.GroupOf(tile.param);
  const int64_t in_shard = tile.begin - group.shard.begin;
  return {group.masters + tile.begin,
          group.moment1 + in_shard,
          group.moment2 + in_shard,
          group.moment2_max != nullptr ? group.moment2_max + in_shard : nullptr,
          tile.size,
          plan.steps[tile.position]};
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

template <typename Rule, typename Cursor, typename Pack, typename Weight>
__device__ void MoveWeights(Cursor cursor, const TileState& state, const Pack& m, const Pack& v,
                            Pack w, Weight* weight) {
  for (size_t i = 0; i < w.size(); ++i) {
    w[i] -= state.step.size * state.Direction<Rule>(m[i], v[i], w[i]);
  }
  cursor.Store(state.master, w);
  if constexpr (kIsHalf<Weight>) cursor.Store(weight, w);
}

// Returns the calling thread's share of the norms. A rule that needs none moves the weights too.
template <typename Rule, typename Grad, typename Weight>
__device__ SquaredNorms UpdateTileMoments(const StepPlan& plan, const TileState& state,
                                          const Grad* grad, Weight* weight) {
  const optim::Moments& moments = state.step.moments;
  float weight_squares = 0;     // NOLINT(misc-const-correctness): unless the rule needs norms
  float direction_squares = 0;  // NOLINT(misc-const-correctness)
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
      const float g = moments.Gradient(grads[i]);
      m[i] = optim::FlushDenormal(moments.First(m[i], g));
      v[i] = optim::FlushDenormal(moments.Second(v[i], g));
    }
    cursor.Store(state.moment1, m);
    cursor.Store(state.moment2, v);
    if constexpr (Rule::kNeedsNorms) {
      for (size_t i = 0; i < w.size(); ++i) {
        const float u = state.Direction<Rule>(m[i], v[i], w[i]);
        weight_squares += measured[i] * measured[i];
        direction_squares += u * u;
      }
    } else {
      if (state.moment2_max != nullptr) {
        const auto before = cursor.Load(state.moment2_max);
        for (size_t i = 0; i < v.size(); ++i) v[i] = optim::Larger(v[i], before[i]);
        cursor.Store(state.moment2_max, v);
      }
      MoveWeights<Rule>(cursor, state, m, v, w, weight);
    }
  };
  ForEachPack(state.size, update, grad, weight, state.master, state.moment1, state.moment2,
              state.moment2_max);
  return {weight_squares, direction_squares};
}

template <typename Rule, typename Weight>
__device__ void UpdateTileWeights(const TileState& state, Weight* weight) {
  const auto update = [&](auto cursor) {
    MoveWeights<Rule>(cursor, state, cursor.Load(state.moment1), cursor.Load(state.moment2),
                      cursor.Load(state.master), weight);
  };
  ForEachPack(state.size, update, weight, state.master, state.moment1, state.moment2);
}

template <typename Rule>
__global__ void __launch_bounds__(kThreads) MomentsKernel(const __grid_constant__ StepPlan plan) {
  const StepTile tile = FindTile(plan, Extent::kShard);
  const TileState state = StateOf(plan, tile);
  if (!state.step.taken) return;
  const Span grad = plan.StepGrad(tile.param);
  SquaredNorms own{};
  VisitFloats(plan.GroupOf(tile.param).weights, tile.begin, [&](auto* weight) {
    // A gradient has its weight's type, unless it was accumulated in float32.
    if (grad.element == Element::kFloat32) {
      own = UpdateTileMoments<Rule>(plan, state, static_cast<float*>(grad.data) + tile.offset,
                                    weight);
    } else {
      own = UpdateTileMoments<Rule>(plan, state,
                                    static_cast<decltype(weight)>(grad.data) + tile.offset, weight);
    }
  });
  if constexpr (Rule::kNeedsNorms) {
    const auto total = BlockSum<2>({own.weight, own.direction});
    if (ThreadIndex() == 0) plan.tile_norms[BlockIndex()] = {total[0], total[1]};
  }
}

template <typename Rule>
__global__ void __launch_bounds__(kThreads) WeightsKernel(const __grid_constant__ StepPlan plan) {
  const StepTile tile = FindTile(plan, Extent::kShard);
  const TileState state = StateOf(plan, tile);
  if (!state.step.taken) return;
  VisitFloats(plan.GroupOf(tile.param).weights, tile.begin,
              [&](auto* weight) { UpdateTileWeights<Rule>(state, weight); });
}

}  // namespace
}  // namespace paddle_ext::gpu
