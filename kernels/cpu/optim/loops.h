// The optimizer's loops, each over one block. Built once per vector level.
#pragma once

#include "kernels/base/span.h"
#include "kernels/cpu/levels.h"
#include "kernels/optim/rules.h"

namespace paddle_ext::cpu {

struct Coefficients {
  optim::Moments moments;
  optim::Rule rule;
  bool use_master_norm;
};

struct StateBlock {
  Span grad;
  Span weight;    // what the model computes with
  float* master;  // the same memory when that is float32
  float* moment1;
  float* moment2;
  float* moment2_max;
  float* direction;  // keeps the update between the two passes; if null, it is computed again
};

struct OptimLoops {
  // Infinite or NaN only if a value is.
  double (*sum_squares)(Span values);
  optim::SquaredNorms (*update_moments)(StateBlock block, Coefficients coefficients);
  void (*update_weights)(StateBlock block, Coefficients coefficients, float step_size);
  // In place of those two, for a rule that needs no norms.
  void (*update_at_once)(StateBlock block, Coefficients coefficients, float step_size);
};

PADDLE_EXT_TABLE_FOR_EACH_LEVEL(OptimLoops)

}  // namespace paddle_ext::cpu
