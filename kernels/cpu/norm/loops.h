// The norms' loops over consecutive rows. Built once per vector level.
#pragma once

#include <cstdint>

#include "kernels/base/span.h"
#include "kernels/cpu/levels.h"

namespace paddle_ext::cpu {

// Arrays with one value for each column hold float64 if x does, and otherwise float32.
struct NormRows {
  Span x;
  int64_t width;
  double epsilon;
  bool centred;
  const void* scale;
};

struct NormLoops {
  void (*forward)(NormRows rows, const void* bias, void* out);
  // Adds to `column_sums`: the scale's gradient and then, if centred, the bias's. Either output may
  // be null.
  void (*backward)(NormRows rows, const void* out_grad, void* x_grad, void* column_sums);
};

PADDLE_EXT_TABLE_FOR_EACH_LEVEL(NormLoops)

}  // namespace paddle_ext::cpu
