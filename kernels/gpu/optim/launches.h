// The step's kernels, one launch each.
#pragma once

#include "kernels/gpu/optim/plan.h"
#include "kernels/gpu/stream.h"

namespace paddle_ext::gpu {

// gradients.cu: passes over the gradients.
void AccumulateGrads(const StepPlan& plan, bool replace, Stream stream);
// Writes tile_squares.
void SquareGrads(const StepPlan& plan, Extent extent, Stream stream);
// Zeroes those that this rank lacks, and applies local_clip_factor if clipping comes first.
void PrepareGrads(const StepPlan& plan, Stream stream);

// decisions.cu: from partial sums to the few numbers that the next pass needs.
// From the whole gradients' tile_squares to local_clip_factor.
void ChooseLocalClip(const StepPlan& plan, Stream stream);
// From the shard's tile_squares to measures. On one rank, also does what DecideStep does.
void MeasureShard(const StepPlan& plan, Stream stream);
// From measures to found_inf, grad_scale and steps. Advances the beta powers and the counters.
void DecideStep(const StepPlan& plan, Stream stream);
// From tile_norms to norms, and to the step sizes of parameters that are not split.
void SumNorms(const StepPlan& plan, Stream stream);
void SizeSplitSteps(const StepPlan& plan, Stream stream);

// update.cu: passes over the shard's state.
// Writes tile_norms too.
void UpdateMoments(const StepPlan& plan, Stream stream);
void UpdateWeights(const StepPlan& plan, Stream stream);

}  // namespace paddle_ext::gpu
