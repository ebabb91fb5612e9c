#include "unittests/cuda/harness/device.h"

#include <cuda/atomic>

#include "kernels/gpu/launch.cuh"

namespace harness {
namespace {

using paddle_ext::gpu::Check;

__global__ void HangKernel(int* released) {
  const cuda::atomic_ref<int, cuda::thread_scope_system> flag(*released);
  while (flag.load(cuda::memory_order_relaxed) == 0) __nanosleep(1000);
}

}  // namespace

int DeviceCount() {
  int count = 0;
  Check(cudaGetDeviceCount(&count), "count the GPUs");
  return count;
}

std::string DescribeDevices() {
  const int count = DeviceCount();
  cudaDeviceProp first{};
  Check(cudaGetDeviceProperties(&first, 0), "describe a GPU");
  return paddle_ext::Concat(count, " x ", first.name);
}

void UseDeviceOfRank(int rank) { Check(cudaSetDevice(rank % DeviceCount()), "choose a GPU"); }

Stream CreateStream() {
  paddle_ext::gpu::Preload(HangKernel);  // or Hang itself could wait for the stream
  Stream stream = nullptr;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return stream;
}

void DestroyStream(Stream stream) { Check(cudaStreamDestroy(stream), "destroy a stream"); }

void BeginCapture(Stream stream) {
  Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "begin a capture");
}

void EndCapture(Stream stream) {
  cudaGraph_t graph = nullptr;
  Check(cudaStreamEndCapture(stream, &graph), "end a capture");
}

void Hang(int* released, Stream stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = config.blockDim = dim3(1);
  config.stream = stream;
  Check(cudaLaunchKernelEx(&config, HangKernel, released), "launch a kernel");
}

}  // namespace harness
