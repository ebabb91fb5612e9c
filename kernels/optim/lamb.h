// LAMB's update rule: w -= StepSize * Direction.
#pragma once

#include <cmath>

#include "kernels/optim/moments.h"

namespace paddle_ext::optim {

struct Lamb {
  static constexpr const char* kName = "LAMB";

  template <typename Value, typename Root>
  PADDLE_EXT_INLINE static Value Direction(const Moments& moments, Value m, Value v, Value w,
                                           const Root& sqrt) {
    return moments.Ratio(m, v, sqrt) + moments.decay * w;
  }

  PADDLE_EXT_INLINE static float StepSize(SquaredNorms norms, float learning_rate, float rate) {
    const double trust_ratio =
        norms.weight > 0 && norms.direction > 0 ? sqrt(norms.weight / norms.direction) : 1;
    return static_cast<float>(trust_ratio * learning_rate * rate);
  }
};

}  // namespace paddle_ext::optim
