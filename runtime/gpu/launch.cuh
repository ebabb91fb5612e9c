// For the CUDA kernels of a user's package: launches on Paddle's GPU and stream.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/gpu/launch.cuh"
#include "runtime/gpu/paddle_gpu.h"

namespace paddle_ext::gpu {

// A thread takes the elements GridIndex(), GridIndex() + GridSize(), and so on.
__device__ inline int64_t GridIndex() { return int64_t{BlockIndex()} * kThreads + ThreadIndex(); }
__device__ inline int64_t GridSize() { return static_cast<int64_t>(gridDim.x) * kThreads; }

// The stream for a launch of one's own. Each library has its own copy of the CUDA runtime, so this
// also tells that copy which GPU to use.
inline Stream StreamOf(const phi::GPUContext& context) {
  Check(cudaSetDevice(context.GetPlace().GetDeviceId()), "select a GPU");
  return context.stream();
}

// Queues kernel(size, arguments...) on enough threads for `size` elements. Throws if CUDA refuses.
template <typename... Parameters, typename... Arguments>
void LaunchOver(const phi::GPUContext& context, void (*kernel)(int64_t, Parameters...),
                int64_t size, const Arguments&... arguments) {
  constexpr int64_t kMostBlocks = 1 << 16;
  const int64_t blocks = std::min((size + kThreads - 1) / kThreads, kMostBlocks);
  Launch(kernel, static_cast<int>(blocks), StreamOf(context), size, arguments...);
}

}  // namespace paddle_ext::gpu
