// The inner loops, each over one block. Built once per vector level. Spans hold float32, float16
// or bfloat16, and arithmetic is in float32.
#pragma once

#include "kernels/base/span.h"

namespace paddle_ext::cpu {

struct LambCoefficients {
  float grad_scale;
  float beta1;
  float beta2;
  float correction1;  // 1 / (1 - beta1_pow)
  float correction2;  // 1 / sqrt(1 - beta2_pow)
  float epsilon;
  float decay;
  bool use_master_norm;
};

struct LambBlock {
  Span grad;
  Span weight;    // what the model computes with
  float* master;  // the same memory when that is float32
  float* moment1;
  float* moment2;
  float* direction;  // keeps the update between the two passes; if null, it is computed again
  bool stream;       // whether to write `direction` past the caches
};

struct SquaredNorms {
  double weight;
  double direction;
};

// Combines arrays of any element type but bytes, in order. The output may be one of them.
struct Combination {
  const void* const* sources;
  int count;
  Span output;
  void* copy;  // a second output, or null
  Reduction reduction;
  int ranks;  // what a mean divides by
};

struct Loops {
  // Infinite or NaN only if a value is.
  double (*sum_squares)(Span values);
  void (*scale)(Span to, Span from, float factor);
  void (*add)(Span to, Span from);
  SquaredNorms (*lamb_moments)(LambBlock block, LambCoefficients coefficients);
  void (*lamb_weights)(LambBlock block, LambCoefficients coefficients, float step_size);
  void (*combine)(Combination job);
  // Like memcpy, but past the caches.
  void (*stream)(void* to, const void* from, int64_t bytes);
};

namespace baseline {
extern const Loops kLoops;
}
namespace avx2 {
extern const Loops kLoops;
}
namespace avx512 {
extern const Loops kLoops;
}

}  // namespace paddle_ext::cpu
