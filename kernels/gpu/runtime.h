// Checked calls of CUDA's runtime, for code that is built with CUDA's headers.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "kernels/base/errors.h"
#include "kernels/gpu/stream.h"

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

inline int CurrentDevice() {
  int device = 0;
  Check(cudaGetDevice(&device), "find the current device");
  return device;
}

inline int Multiprocessors() {
  int count = 0;
  Check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, CurrentDevice()),
        "count the multiprocessors");
  return count;
}

// Makes a device current while it lives.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : previous_(CurrentDevice()) {
    Check(cudaSetDevice(device), "select a GPU");
  }
  ~DeviceScope() { Dismiss(cudaSetDevice(previous_)); }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int previous_;
};

// A place in a stream of the current device. It stays valid when that stream is destroyed.
class Event {
 public:
  Event() { Check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event"); }
  ~Event() { Dismiss(cudaEventDestroy(event_)); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  // Moves it to the end of what `stream` holds now.
  void Record(Stream stream) { Check(cudaEventRecord(event_, stream), "record an event"); }

  // Later work on `stream` waits for it. The host does not.
  void Precede(Stream stream) const {
    Check(cudaStreamWaitEvent(stream, event_, 0), "order two streams");
  }

  bool IsReached() const {
    const cudaError_t status = cudaEventQuery(event_);
    if (status == cudaErrorNotReady) {
      Dismiss(status);
      return false;
    }
    Check(status, "finish a stream");
    return true;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

}  // namespace paddle_ext::gpu
