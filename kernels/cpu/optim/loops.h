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

// The second pass over a block whose update was kept.
struct KeptMove {
  Span weight;
  float* master;
  const float* direction;
  float step_size;
};

struct OptimLoops {
  // Infinite or NaN only if a value is.
  double (*sum_squares)(Span values);
  // Makes `earlier` on the way, each element before the block's direction takes its place. Their
  // weights have one type.
  optim::SquaredNorms (*update_moments)(StateBlock block, Coefficients coefficients,
                                        KeptMove earlier);
  void (*move_weights)(KeptMove move);
  // The second pass if the update was not kept.
  void (*update_weights)(StateBlock block, Coefficients coefficients, float step_size);
  // In place of both passes, for a rule that needs no norms.
  void (*update_at_once)(StateBlock block, Coefficients coefficients, float step_size);
};

PADDLE_EXT_TABLE_FOR_EACH_LEVEL(OptimLoops)

}  // namespace paddle_ext::cpu
