// LayerNorm and RMSNorm over the rows of a matrix, as every device sees them.
#pragma once

#include <cstdint>

#include "kernels/base/span.h"

namespace paddle_ext::norm {

// Either all spans hold float64, or each holds float32, float16 or bfloat16. An empty span stands
// for an absent tensor.
struct Problem {
  Span x;
  int64_t width = 0;
  Span scale;
  double epsilon = 0;
  bool centred = false;  // whether the mean is subtracted, as in LayerNorm

  int64_t rows() const { return width > 0 ? x.size / width : 0; }
};

struct Forward : Problem {
  Span bias;
  void* out = nullptr;  // like x
};

// The statistics are measured again: the rows have to be read anyway, and a mean that was saved in
// float32 would have lost the digits that matter when it is far larger than the spread.
struct Backward : Problem {
  const void* out_grad = nullptr;  // like x
  // Each is left out if it is null or empty.
  void* x_grad = nullptr;
  Span scale_grad;
  Span bias_grad;

  bool has_column_sums() const { return scale_grad.size > 0 || bias_grad.size > 0; }
};

}  // namespace paddle_ext::norm
