#pragma once

#include "kernels/gpu/check.h"
#include "kernels/gpu/stream.h"

namespace paddle_ext::gpu {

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
