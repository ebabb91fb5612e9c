// Applies an update rule to this rank's shard. One that needs norms takes two passes over each
// parameter: the moments, and then the weights.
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

// The hardware prefetches along an array, but gradients outside the flat buffer lie far apart.
void PrefetchStart(Span span);

// A parameter that a step updates, with its coefficients.
struct Updated {
  const optim::Param* param;
  Coefficients coefficients;
};

// Begin and Finish are Backend's Update and Finish, for a step that is taken.
class ShardUpdate {
 public:
  ShardUpdate(const optim::Problem& problem, Machine machine)
      : problem_(problem), threads_(machine.threads), loops_(OptimLoopsOf(machine.vector_level)) {}

  Span Begin(const std::vector<Updated>& all);
  void Finish() const;

 private:
  KeptMove MoveOf(const optim::Param& param, const float* direction,
                  optim::SquaredNorms norms) const;
  StateBlock Block(const optim::Param& param, int64_t index, float* direction) const;
  void UpdateAtOnce(const std::vector<Updated>& all) const;
  optim::SquaredNorms UpdateMoments(const Updated& updated, float* direction,
                                    KeptMove earlier) const;
  void MoveWeights(KeptMove move, int64_t first_block = 0) const;
  void UpdateWeights(const Updated& updated, optim::SquaredNorms norms) const;
  void UpdateSmall(const Updated& updated) const;

  const optim::Problem& problem_;
  int threads_;
  const OptimLoops& loops_;

  std::vector<std::pair<const Updated*, size_t>> split_;  // each with the place of its norms
  std::vector<optim::SquaredNorms> split_norms_;
};

}  // namespace paddle_ext::cpu
