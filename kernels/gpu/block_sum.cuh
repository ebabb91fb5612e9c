#pragma once

#include <array>

#include "kernels/gpu/launch.cuh"

namespace paddle_ext::gpu {

// Every lane gets the same total.
template <typename Real>
__device__ Real WarpSum(Real value) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0U, value, distance);
  }
  return value;
}

// Adds each of `values` over the block's threads, always in the same order. Only thread 0 gets the
// totals. A kernel may call it once: a second call could overwrite what thread 0 is still reading.
template <size_t kCount>
__device__ std::array<double, kCount> BlockSum(std::array<double, kCount> values) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ std::array<std::array<double, kCount>, kWarps> warp_sums;
  for (double& value : values) value = WarpSum(value);
  if (ThreadIndex() % kWarpSize == 0) warp_sums[ThreadIndex() / kWarpSize] = values;
  __syncthreads();
  if (ThreadIndex() == 0) {
    for (int warp = 1; warp < kWarps; ++warp) {
      for (size_t i = 0; i < kCount; ++i) values[i] += warp_sums[warp][i];
    }
  }
  return values;
}

}  // namespace paddle_ext::gpu
