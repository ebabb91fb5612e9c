// What we use of a CUDA build of Paddle. Its own declarations need the headers of cuDNN, cuBLAS and
// four more libraries, gigabytes that a user need not have. A test compiles our sources both ways,
// and checks that they ask for the same symbols.
#pragma once

#ifdef PADDLE_WITH_CUDA

#include "paddle/phi/backends/dynload/dynamic_loader.h"
#include "paddle/phi/backends/gpu/gpu_context.h"
#include "paddle/phi/backends/gpu/gpu_info.h"

#else

#include "paddle/phi/core/device_context.h"

struct CUstream_st;

namespace phi {

// Only Paddle makes one.
class GPUContext : public DeviceContext {
 public:
  GPUContext() = delete;
  CUstream_st* stream() const;
};

namespace dynload {
void* GetNCCLDsoHandle();
}

namespace backends::gpu {
void SetDeviceId(int id);
}

}  // namespace phi

#endif
