// What a step decides between its passes, on either device: how gradients are scaled and clipped,
// whether the step is taken, and what the ranks compare.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/base/inline.h"
#include "kernels/optim/problem.h"

namespace paddle_ext::optim {

PADDLE_EXT_INLINE Complaint CheckScalars(const State& state) {
  const float rate = *state.learning_rate;
  const float scale = *state.loss_scale;
  if (!std::isfinite(rate)) return {Fault::kUnusableRate, rate};
  if (!std::isfinite(scale) || scale <= 0) return {Fault::kUnusableLossScale, scale};
  return {};
}

// Undoes a division by the number of ranks that each rank has made already.
PADDLE_EXT_INLINE double RankFactor(const State& state) {
  return state.options.grad_scaled_by_nranks ? static_cast<double>(state.nranks) : 1.0;
}

PADDLE_EXT_INLINE double ClipFactor(double norm, double limit) {
  return fmin(1.0, limit / (norm + 1e-6));
}

// For this rank's own gradients, which still have the loss scale in them.
PADDLE_EXT_INLINE double LocalClipFactor(const State& state, double squares) {
  if (!std::isfinite(squares) || CheckScalars(state)) return 1;
  return ClipFactor(RankFactor(state) * sqrt(squares),
                    double{*state.loss_scale} * state.options.max_grad_norm);
}

// What the update multiplies the gradients by.
struct GradScales {
  double unclipped;
  double clipped;
};

// Of a sum over all ranks, in which each shard was counted once for every rank that holds it.
PADDLE_EXT_INLINE double CountedOnce(const State& state, double all_squares) {
  return all_squares * static_cast<double>(state.nshards) / static_cast<double>(state.nranks);
}

// Takes the sum of squares over all ranks. Writes `found_inf` and `grad_norm`.
PADDLE_EXT_INLINE GradScales ChooseGradScales(const State& state, double all_squares) {
  const Options& options = state.options;
  const double squares = CountedOnce(state, all_squares);
  const double scale = RankFactor(state) / *state.loss_scale;
  double norm = scale * sqrt(squares);
  if (options.phase == Phase::kUpdate && std::isfinite(norm)) norm = *state.grad_norm;
  double clip = 1;
  if (options.max_grad_norm > 0 && options.clip_after_reduce) {
    clip = ClipFactor(norm, options.max_grad_norm);
  } else if (state.clips_before_reduce() && state.nranks == 1) {
    clip = LocalClipFactor(state, squares);
  }
  *state.found_inf = !std::isfinite(norm);
  if (state.grad_norm != nullptr) *state.grad_norm = static_cast<float>(norm);
  return {scale, scale * clip};
}

// `measures` have been added up over all ranks.
PADDLE_EXT_INLINE float GradScaleOf(const State& state, const Param& param, GradScales scales,
                                    const MeasureLayout& layout, const double* measures) {
  double scale = param.clipped ? scales.clipped : scales.unclipped;
  if (param.clipped && state.clips_each_tensor()) {
    const double norm = scale * sqrt(CountedOnce(state, measures[layout.Squares(param)]));
    if (norm > state.options.max_tensor_norm) scale *= state.options.max_tensor_norm / norm;
  }
  return static_cast<float>(scale);
}

PADDLE_EXT_INLINE void CountStep(const State& state) {
  const bool skipped = *state.found_inf;
  if (!skipped) ++*state.step;
  if (state.skipped_steps == nullptr) return;
  state.skipped_steps[0] += skipped ? 1 : 0;
  state.skipped_steps[1] = skipped ? state.skipped_steps[1] + 1 : 0;
}

PADDLE_EXT_INLINE void AdvanceBetaPowers(const State& state, const Param& param) {
  const int64_t index = state.shared_beta_pow ? 0 : param.index;
  state.beta1_pow[index] = FlushDenormal(state.beta1_pow[index] * param.beta1);
  state.beta2_pow[index] = FlushDenormal(state.beta2_pow[index] * param.beta2);
}

PADDLE_EXT_INLINE Moments MomentsOf(const State& state, const Param& param, float grad_scale) {
  const int64_t index = state.shared_beta_pow ? 0 : param.index;
  return {param.beta1,
          param.beta2,
          CorrectionsAt(state.beta1_pow[index], state.beta2_pow[index]),
          UsableEpsilon(param.epsilon),
          param.decay,
          grad_scale,
          param.clipped ? state.options.bounds : Bounds{}};
}

PADDLE_EXT_INLINE bool NeedsNorms(const State& state) {
  return VisitRule(state.options.rule, [](auto rule) { return decltype(rule)::kNeedsNorms; });
}

PADDLE_EXT_INLINE float StepSizeOf(const State& state, const Param& param, SquaredNorms norms) {
  return VisitRule(state.options.rule, [&](auto rule) {
    return rule.StepSize(norms, *state.learning_rate, param.rate);
  });
}

template <typename Word>
PADDLE_EXT_INLINE uint64_t WordAt(const void* values, int64_t index) {
  Word word = 0;
  memcpy(&word, static_cast<const Word*>(values) + index, sizeof(word));
  return word;
}

PADDLE_EXT_INLINE double HashWeight(const State& state, const Param& param) {
  const void* values = state.GroupOf(param).weights.data;
  return HashSample(param.index, param.elements, [&](int64_t at) {
    return param.half ? WordAt<uint16_t>(values, at) : WordAt<uint32_t>(values, at);
  });
}

// `weights` is the sum of HashWeight over all parameters.
PADDLE_EXT_INLINE void WriteMarks(const State& state, double weights, const Marks& marks) {
  const uint64_t settings =
      Hash(Hash(state.settings_hash, *state.step), WordAt<uint32_t>(state.loss_scale, 0));
  marks.Write(state.partition.part, !std::isfinite(*state.learning_rate),
              WordAt<uint32_t>(state.learning_rate, 0), settings, weights);
}

}  // namespace paddle_ext::optim
