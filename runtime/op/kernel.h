// What a kernel's source needs from Paddle, and no more: these headers are slow to compile.
#pragma once

#include <limits>
#include <string>
#include <vector>

#include "kernels/base/errors.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/common/int_array.h"
#include "paddle/phi/common/scalar.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/utils/optional.h"
#include "runtime/gpu/paddle_gpu.h"

// These instantiate a kernel template for the dtypes that its spec lists: on the CPU, on the GPU if
// the build has one, and on both.
#define PADDLE_EXT_INSTANTIATE(kernel) PADDLE_EXT_INSTANTIATE_##kernel(phi::CPUContext)

#ifdef PADDLE_EXT_WITH_GPU
#define PADDLE_EXT_INSTANTIATE_GPU(kernel) PADDLE_EXT_INSTANTIATE_##kernel(phi::GPUContext)
#else
#define PADDLE_EXT_INSTANTIATE_GPU(kernel) static_assert(true)
#endif

#define PADDLE_EXT_INSTANTIATE_BOTH(kernel) \
  PADDLE_EXT_INSTANTIATE(kernel);           \
  PADDLE_EXT_INSTANTIATE_GPU(kernel)
