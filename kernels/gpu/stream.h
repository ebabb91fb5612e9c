#pragma once

struct CUstream_st;

namespace paddle_ext::gpu {

// A cudaStream_t of the current device, for code that is built without CUDA's headers.
using Stream = CUstream_st*;

}  // namespace paddle_ext::gpu
