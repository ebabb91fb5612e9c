#include "runtime/device/places.h"

#include "paddle/phi/backends/context_pool.h"
#include "runtime/gpu/paddle_gpu.h"

namespace paddle_ext {

bool IsGpu([[maybe_unused]] const phi::Place& place) {
#ifdef PADDLE_EXT_WITH_GPU
  return place.GetType() == GpuPlace(0).GetType();
#else
  return false;
#endif
}

phi::DeviceContext* ContextAt(const phi::Place& place) {
#ifdef PADDLE_EXT_WITH_GPU
  if (IsGpu(place)) phi::backends::gpu::SetDeviceId(place.GetDeviceId());
#endif
  return phi::DeviceContextPool::Instance().Get(place);
}

}  // namespace paddle_ext
