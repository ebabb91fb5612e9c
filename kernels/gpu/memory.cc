#include "kernels/gpu/memory.h"

#include "kernels/gpu/check.h"

namespace paddle_ext::gpu {

DeviceMemory AllocateDevice(int64_t bytes) {
  void* memory = nullptr;
  Check(cudaMalloc(&memory, bytes), "allocate device memory");
  return DeviceMemory(static_cast<char*>(memory));
}

void FreeDevice::operator()(void* memory) const { Dismiss(cudaFree(memory)); }

void* AllocatePinned(size_t bytes) {
  void* memory = nullptr;
  Check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
        "allocate pinned memory");
  return memory;
}

void FreePinned::operator()(void* memory) const { Dismiss(cudaFreeHost(memory)); }

}  // namespace paddle_ext::gpu
