// LAMB's update rule: AdamW's, with each tensor's step in proportion to its weights.
#pragma once

#include <cmath>

#include "kernels/optim/adamw.h"

namespace paddle_ext::optim {

struct Lamb : AdamW {
  static constexpr const char* kName = "LAMB";
  static constexpr bool kNeedsNorms = true;

  PADDLE_EXT_INLINE static float StepSize(SquaredNorms norms, float learning_rate, float rate) {
    const double trust_ratio =
        norms.weight > 0 && norms.direction > 0 ? sqrt(norms.weight / norms.direction) : 1;
    return static_cast<float>(trust_ratio * learning_rate * rate);
  }
};

}  // namespace paddle_ext::optim
