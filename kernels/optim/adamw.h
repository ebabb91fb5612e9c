// AdamW's update rule: w -= StepSize * Direction.
#pragma once

#include "kernels/optim/moments.h"

namespace paddle_ext::optim {

struct AdamW {
  static constexpr const char* kName = "AdamW";
  static constexpr bool kNeedsNorms = false;

  template <typename Value, typename Root>
  PADDLE_EXT_INLINE static Value Direction(const Moments& moments, Value m, Value v, Value w,
                                           const Root& sqrt) {
    return moments.Ratio(m, v, sqrt) + moments.decay * w;
  }

  PADDLE_EXT_INLINE static float StepSize(SquaredNorms /*norms*/, float learning_rate, float rate) {
    return learning_rate * rate;
  }
};

}  // namespace paddle_ext::optim
