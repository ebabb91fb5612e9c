#include "kernels/gpu/stream.h"

#include <algorithm>

#include "kernels/gpu/runtime.h"

namespace paddle_ext::gpu {

void Upload(void* device, const void* host, int64_t bytes, Stream stream) {
  // CUDA takes a copy of pageable memory at once, and up to this size never waits for the stream.
  constexpr int64_t kLargestAsynchronousCopy = int64_t{64} << 10;
  for (int64_t at = 0; at < bytes; at += kLargestAsynchronousCopy) {
    Check(cudaMemcpyAsync(static_cast<char*>(device) + at, static_cast<const char*>(host) + at,
                          std::min(kLargestAsynchronousCopy, bytes - at), cudaMemcpyHostToDevice,
                          stream),
          "copy to the device");
  }
}

void Copy(void* to, const void* from, int64_t bytes, Stream stream) {
  if (bytes == 0 || to == from) return;
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream), "copy on the device");
}

void Download(void* host, const void* device, int64_t bytes, Stream stream) {
  if (bytes == 0) return;
  Check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream), "copy to the host");
  Synchronize(stream);
}

void Synchronize(Stream stream) { Check(cudaStreamSynchronize(stream), "finish a stream"); }

void FinishAndDestroy::operator()(Stream stream) const {
  Dismiss(cudaStreamSynchronize(stream));
  Dismiss(cudaStreamDestroy(stream));
}

OwnedStream MakeStream() {
  Stream stream = nullptr;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return OwnedStream(stream);
}

void RefuseGraphCapture(const char* what, Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  Check(cudaStreamIsCapturing(stream, &status), "inspect a stream");
  if (status != cudaStreamCaptureStatusNone) {
    Fail<std::runtime_error>(what,
                             " cannot be captured in a CUDA graph. Call it outside the graph");
  }
}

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
