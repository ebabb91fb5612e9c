// What a kernel can ask of the device that it runs on, so that one source serves CPU and GPU.
// It has memory and collectives. An op that has arithmetic of its own picks it with kIsGpu.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "kernels/base/span.h"
#include "kernels/comm/communicator.h"
#include "kernels/gpu/workspace.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "runtime/gpu/paddle_gpu.h"

namespace paddle_ext {

// It lasts for one run of a kernel. Pointers are in the device's memory unless they say "host". A
// GPU queues the work on Paddle's stream, and waits only where that is noted.
class Device {
 public:
  struct Move {
    Span to;
    Span from;
  };

  explicit Device(const phi::DeviceContext& context) : context_(context) {}
  virtual ~Device() = default;

  const phi::DeviceContext& context() const { return context_; }

  virtual void Upload(void* to, const void* host, int64_t bytes) = 0;
  // Waits.
  virtual void Download(void* host, const void* from, int64_t bytes) = 0;
  // The two are the same, or do not overlap.
  virtual void Copy(void* to, const void* from, int64_t bytes) = 0;
  virtual void Zero(Span to) = 0;
  virtual void Fill(float* to, int64_t size, float value) = 0;

  // These three take float32, float16 and bfloat16.
  virtual void CopyAll(const std::vector<Move>& moves) = 0;
  virtual void Convert(Span to, Span from) = 0;
  virtual void Add(Span to, Span from) = 0;
  // As a mean over `ranks` does.
  virtual void Divide(Span values, int ranks) = 0;

  // Our collectives for one of Paddle's process groups. It lives as long as the process.
  virtual Communicator* Group(int group_id) = 0;
  // Waits for the collectives that are queued, and throws if one has failed.
  virtual void FinishCollectives() = 0;
  // Likewise, and tells the peers that this rank has left. For the end of the process.
  virtual void LeaveGroups() = 0;

 private:
  const phi::DeviceContext& context_;
};

class GpuDevice : public Device {
 public:
  using Device::Device;

  virtual gpu::Stream stream() const = 0;
  // Lends memory for work that is queued while this device lives.
  virtual gpu::Scratch scratch() = 0;
};

template <typename Context>
constexpr bool kIsGpu = std::is_same_v<Context, phi::GPUContext>;

std::unique_ptr<Device> DeviceOf(const phi::CPUContext& context);
// Only in a build for a CUDA Paddle.
std::unique_ptr<GpuDevice> DeviceOf(const phi::GPUContext& context);

}  // namespace paddle_ext
