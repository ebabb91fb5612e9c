#pragma once

#include <cstdint>
#include <memory>

#include "kernels/gpu/comm/courier.h"

namespace paddle_ext::gpu {

// Device memory that processes share, mapped for the current device. It lasts until the last of
// them has let go, however the others end, and its pages hold nothing else. With cudaIpc*, it would
// end with the process that made it, and could expose the rest of a 2 MiB page.
//
// Failures throw. Destroying it waits for the device.
class SharedMemory {
 public:
  explicit SharedMemory(int64_t bytes);
  // What another process has made, with the same `bytes`.
  SharedMemory(int64_t bytes, const Descriptor& exported);
  SharedMemory(SharedMemory&& other) noexcept;
  SharedMemory& operator=(SharedMemory&&) = delete;
  ~SharedMemory();

  char* data() const;
  Descriptor Export() const;

 private:
  class Mapping;

  std::unique_ptr<Mapping> mapping_;
};

}  // namespace paddle_ext::gpu
