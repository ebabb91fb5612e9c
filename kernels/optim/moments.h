// Adam's two moments, on which every update rule builds. A `Value` is a float or a vector of them.
#pragma once

#include <cmath>
#include <limits>

#include "kernels/base/inline.h"

namespace paddle_ext::optim {

// They undo the moments' bias toward the zeros that they start from.
struct Corrections {
  float first;
  float second;
};

PADDLE_EXT_INLINE Corrections CorrectionsAt(float beta1_pow, float beta2_pow) {
  return {1 / (1 - beta1_pow), 1 / sqrtf(1 - beta2_pow)};
}

// With an epsilon of 0, an element that never had a gradient would become 0 / 0.
PADDLE_EXT_INLINE float UsableEpsilon(float epsilon) {
  return fmaxf(epsilon, std::numeric_limits<float>::min());
}

// State that only decays would otherwise stop at a few denormal units, and never reach zero.
PADDLE_EXT_INLINE float FlushDenormal(float value) {
  return fabsf(value) < std::numeric_limits<float>::min() ? 0 : value;
}

// What a parameter's gradient is clipped to, element by element.
struct Bounds {
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
};

template <typename Value>
PADDLE_EXT_INLINE Value Larger(Value a, Value b) {
  return a > b ? a : b;
}

// One parameter's coefficients in one step.
struct Moments {
  float beta1;
  float beta2;
  Corrections corrections;
  float epsilon;
  float decay;
  float grad_scale;
  Bounds bounds;

  // Unscaled and clipped.
  template <typename Value>
  PADDLE_EXT_INLINE Value Gradient(Value stored) const {
    const Value high = bounds.high - Value{};
    const Value g = Larger(stored * grad_scale, bounds.low - Value{});
    return g < high ? g : high;
  }

  template <typename Value>
  PADDLE_EXT_INLINE Value First(Value m, Value g) const {
    return beta1 * m + (1 - beta1) * g;
  }

  template <typename Value>
  PADDLE_EXT_INLINE Value Second(Value v, Value g) const {
    return beta2 * v + (1 - beta2) * g * g;
  }

  // Each device brings its own square root of a Value.
  template <typename Value, typename Root>
  PADDLE_EXT_INLINE Value Ratio(Value m, Value v, const Root& sqrt) const {
    return m * corrections.first / (sqrt(v) * corrections.second + epsilon);
  }
};

// Of a whole parameter.
struct SquaredNorms {
  double weight;
  double direction;
};

}  // namespace paddle_ext::optim
