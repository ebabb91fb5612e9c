// Which of Paddle's places our kernels run on.
#pragma once

#include "paddle/phi/common/place.h"
#include "paddle/phi/core/device_context.h"

namespace paddle_ext {

// Only in a build for a CUDA Paddle. It has a file to itself, which the emulated build replaces.
phi::Place GpuPlace(int id);

// Always false in a build without GPU kernels.
bool IsGpu(const phi::Place& place);

// Paddle's context for a place. A GPU becomes the thread's current one, as before Paddle's own ops.
phi::DeviceContext* ContextAt(const phi::Place& place);

}  // namespace paddle_ext
