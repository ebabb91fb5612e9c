// Streams and copies, for code that is built without CUDA's headers. Failures throw.
#pragma once

#include <cstdint>
#include <memory>

struct CUstream_st;

namespace paddle_ext::gpu {

// A cudaStream_t of the current device.
using Stream = CUstream_st*;

// Does not wait for the stream, and `host` may be reused at once. It must not be pinned.
void Upload(void* device, const void* host, int64_t bytes, Stream stream);
// Within the device. The two are the same, or do not overlap.
void Copy(void* to, const void* from, int64_t bytes, Stream stream);
// Waits for the stream.
void Download(void* host, const void* device, int64_t bytes, Stream stream);

void Synchronize(Stream stream);

struct FinishAndDestroy {
  void operator()(Stream stream) const;
};

using OwnedStream = std::unique_ptr<CUstream_st, FinishAndDestroy>;

// It does not wait for the default stream.
OwnedStream MakeStream();

// For work whose arguments change at every call, which a replay would get wrong in silence.
void RefuseGraphCapture(const char* what, Stream stream);

}  // namespace paddle_ext::gpu
