// Which of Paddle's places our kernels run on, and where their memory comes from.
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

// From now on, Paddle's CPU kernels get their large outputs from one arena. A forked child goes
// back to Paddle's allocator.
//
// Paddle asks glibc for each tensor, aligned to a page. Its executor allocates on several threads
// and frees on another, and glibc then keeps many times what is in use: a freed block is too small
// for the next one of its size plus the alignment, and each thread has a heap of its own.
void UseHostArena();

}  // namespace paddle_ext
