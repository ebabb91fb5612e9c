#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "kernels/base/errors.h"

namespace paddle_ext::gpu {

inline void Check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next library to look would report it again, as its own
  const char* advice = status == cudaErrorInsufficientDriver
                           ? ". Update the driver, or name an older nvcc in CUDACXX and build again"
                           : "";
  Fail<std::runtime_error>("CUDA failed to ", action, ": ", cudaGetErrorString(status), advice);
}

// For destructors, which have nobody to tell. An error that matters is sticky, and the next call
// reports it.
inline void Dismiss(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
}

}  // namespace paddle_ext::gpu
