// Paddle's GPU. The device of accelerator.cc plays its part where that is loaded, or else the CPU.
#include <cuda_runtime.h>
#include <dlfcn.h>

#include "runtime/device/places.h"
#include "runtime/gpu/paddle_gpu.h"
#include "unittests/simt/simt.h"

phi::Place paddle_ext::GpuPlace(int id) {
  static const bool is_loaded = dlopen("libaccelerator.so", RTLD_NOW | RTLD_NOLOAD) != nullptr;
  if (is_loaded) return phi::CustomPlace("accelerator", id);
  return phi::CPUPlace();
}

void phi::backends::gpu::SetDeviceId(int /*id*/) {}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): Paddle's is not
CUstream_st* phi::GPUContext::stream() const {
  static CUstream_st* const stream = [] {
    simt::UseHostMemory();
    simt::DenyPeerAccess();  // other ranks are other processes, each with an emulator of its own
    cudaStream_t created = nullptr;
    cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking);
    return created;
  }();
  return stream;
}

extern "C" void read_counters(simt::Counters* counters) { *counters = simt::ReadCounters(); }
