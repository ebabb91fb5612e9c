// What a kernel's source needs from Paddle, and no more: these headers are slow to compile.
#pragma once

#include <string>
#include <vector>

#include "kernels/errors.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/utils/optional.h"

// Instantiates a kernel template for the dtypes that its spec lists.
#define PADDLE_EXT_INSTANTIATE(kernel) PADDLE_EXT_INSTANTIATE_##kernel
