#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "kernels/gpu/runtime.h"
#include "kernels/gpu/stream.h"

// ThreadSanitizer tells only 255 threads apart, so its build of the tests has smaller blocks.
#ifndef PADDLE_EXT_MOST_THREADS
#define PADDLE_EXT_MOST_THREADS 512
#endif

namespace paddle_ext::gpu {

constexpr int kMostThreads = PADDLE_EXT_MOST_THREADS;
// In a block, unless its launch says otherwise.
constexpr int kThreads = std::min(256, kMostThreads);
constexpr int kWarpSize = 32;
static_assert(kThreads % kWarpSize == 0);

__device__ inline int ThreadIndex() { return static_cast<int>(threadIdx.x); }
__device__ inline int BlockIndex() { return static_cast<int>(blockIdx.x); }

// CUDA otherwise loads a kernel at its first launch, which may wait for all running kernels.
template <typename... Parameters>
void Preload(void (*kernel)(Parameters...)) {
  cudaFuncAttributes attributes{};
  Check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
}

struct Grid {
  int blocks;
  int threads;
};

// Unlike <<<>>>, this is C++, and returns its own error rather than an earlier call's.
template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), Grid grid, Stream stream,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks);
  config.blockDim = dim3(grid.threads);
  config.stream = stream;
  Check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), int blocks, Stream stream,
            const Arguments&... arguments) {
  Launch(kernel, Grid{blocks, kThreads}, stream, arguments...);
}

}  // namespace paddle_ext::gpu
