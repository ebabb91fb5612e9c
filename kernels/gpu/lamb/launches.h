// The step's kernels, one launch each.
#pragma once

#include "kernels/gpu/lamb/plan.h"
#include "kernels/gpu/stream.h"

namespace paddle_ext::gpu {

// gradients.cu: passes over the gradients.
void AccumulateGrads(const LambPlan& plan, bool replace, Stream stream);
// Writes tile_squares.
void SquareGrads(const LambPlan& plan, Extent extent, Stream stream);
// Zeroes those that this rank lacks, and applies local_clip_factor if clipping comes first.
void PrepareGrads(const LambPlan& plan, Stream stream);

// decisions.cu: from partial sums to the few numbers that the next pass needs.
// From the whole gradients' tile_squares to local_clip_factor.
void ChooseLocalClip(const LambPlan& plan, Stream stream);
// From the shard's tile_squares to measures. On one rank, also does what DecideStep does.
void MeasureShard(const LambPlan& plan, Stream stream);
// From measures to found_inf, grad_scale and steps. Advances the beta powers and the counters.
void DecideStep(const LambPlan& plan, Stream stream);
// From tile_norms to norms, and to the step sizes of parameters that are not split.
void SumNorms(const LambPlan& plan, Stream stream);
void SizeSplitSteps(const LambPlan& plan, Stream stream);

// update.cu: passes over the shard's state.
// Writes tile_norms too.
void UpdateMoments(const LambPlan& plan, Stream stream);
void UpdateWeights(const LambPlan& plan, Stream stream);

}  // namespace paddle_ext::gpu
