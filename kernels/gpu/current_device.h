#pragma once

#include "kernels/gpu/check.h"

namespace paddle_ext::gpu {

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

}  // namespace paddle_ext::gpu
