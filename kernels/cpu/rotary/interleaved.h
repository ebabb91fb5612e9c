// A rotary embedding that pairs neighbouring columns, which a formula cannot say.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cpu/machine.h"

namespace paddle_ext::cpu {

template <typename T>
struct Rotation {
  std::vector<int64_t> shape;  // of `x` and `out`, with an even last size
  std::vector<int64_t> table_shape;
  const T* x;
  const T* cosine;
  const T* sine;
  T* out;
  bool transposed;
};

// Throws unless the tables broadcast to `x`, with a column for each of its columns or pairs.
template <typename T>
void RotatePairs(const Rotation<T>& rotation, Machine machine = {});

}  // namespace paddle_ext::cpu
