#include "kernels/gpu/pinned.h"

#include "kernels/gpu/check.h"

namespace paddle_ext::gpu {

void* AllocatePinned(size_t bytes) {
  void* memory = nullptr;
  Check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
        "allocate pinned memory");
  return memory;
}

void FreePinned::operator()(void* memory) const { Dismiss(cudaFreeHost(memory)); }

}  // namespace paddle_ext::gpu
