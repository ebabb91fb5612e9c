// Applies an update rule to this rank's shard, in two passes: the moments, and then the weights.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "kernels/cpu/machine.h"
#include "kernels/cpu/optim/loops.h"
#include "kernels/optim/problem.h"

namespace paddle_ext::cpu {

// The part of the step's gradient that this rank's shard covers.
Span GradInShard(const optim::State& state, const optim::Param& param);

// The loops prefetch along their arrays, but gradients outside the flat buffer lie far apart.
void PrefetchStart(Span span);

// Begin and Finish are Backend's Update and Finish, for a step that is taken.
class ShardUpdate {
 public:
  ShardUpdate(const optim::Problem& problem, Machine machine)
      : problem_(problem), threads_(machine.threads), loops_(OptimLoopsOf(machine.vector_level)) {}

  Span Begin(const std::vector<const optim::Param*>& params, float grad_scale);
  void Finish() const;

 private:
  StateBlock Block(const optim::Param& param, int64_t index, float* direction) const;
  Coefficients CoefficientsOf(const optim::Param& param) const;
  optim::SquaredNorms UpdateMoments(const optim::Param& param, float* direction) const;
  void UpdateWeights(const optim::Param& param, float* direction, optim::SquaredNorms norms) const;
  void UpdateSmall(const optim::Param& param) const;

  const optim::Problem& problem_;
  int threads_;
  const OptimLoops& loops_;

  float grad_scale_ = 1;
  std::vector<std::pair<const optim::Param*, size_t>> split_;  // each with the place of its norms
  std::vector<optim::SquaredNorms> split_norms_;
};

}  // namespace paddle_ext::cpu
