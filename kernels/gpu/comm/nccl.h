// NCCL 2.19 or newer as the vendor. `library` is its handle from dlopen.
#pragma once

#include <memory>
#include <string>

#include "kernels/gpu/comm/vendor.h"

namespace paddle_ext::gpu {

// Bytes that one member makes and gives to the others. Its process must last until all have joined.
std::string MakeNcclId(void* library);

// On a communicator of its own, since a fault aborts it. Nothing is communicated until Join.
std::unique_ptr<Vendor> MakeNccl(void* library, const std::string& id, int rank, int size);

}  // namespace paddle_ext::gpu
