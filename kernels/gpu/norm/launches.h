// The norms' kernels. Pointers without a type have that of x, or that of its arithmetic ("Real").
#pragma once

#include <cstdint>

#include "kernels/gpu/stream.h"
#include "kernels/norm/problem.h"

namespace paddle_ext::gpu {

// A scale or a bias.
struct Columns {
  const void* data = nullptr;  // null if it is absent
  bool widened = false;        // whether it holds Real
};

// Each block of the backward pass adds up the gradients of the scale and the bias over its own
// rows. These are matrices of Real with a row for each block, or null where a gradient is not
// wanted.
struct BlockSums {
  void* scale = nullptr;
  void* bias = nullptr;
};

// The size of one of those matrices.
int64_t BlockSumBytes(const norm::Backward& problem);

// They take the scale and the bias from their own arguments, not from `problem`.
void LaunchNorm(const norm::Forward& problem, Columns scale, Columns bias, Stream stream);
void LaunchNorm(const norm::Backward& problem, Columns scale, BlockSums sums, Stream stream);

}  // namespace paddle_ext::gpu
