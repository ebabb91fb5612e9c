#include "kernels/gpu/event.h"

#include "kernels/gpu/check.h"

namespace paddle_ext::gpu {

Event::Event() {
  cudaEvent_t event = nullptr;
  Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  event_.reset(event);
}

void Event::Destroy::operator()(CUevent_st* event) const { Dismiss(cudaEventDestroy(event)); }

void Event::Record(Stream stream) {
  Check(cudaEventRecord(event_.get(), stream), "record an event");
}

void Event::Precede(Stream stream) const {
  Check(cudaStreamWaitEvent(stream, event_.get(), 0), "order two streams");
}

bool Event::IsReached() const {
  const cudaError_t status = cudaEventQuery(event_.get());
  if (status == cudaErrorNotReady) {
    Dismiss(status);
    return false;
  }
  Check(status, "finish a stream");
  return true;
}

}  // namespace paddle_ext::gpu
