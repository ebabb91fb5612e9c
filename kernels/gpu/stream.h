// Streams, memory and copies, for code that is built without CUDA's headers. Failures throw.
#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <type_traits>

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

// Memory that outlives a call. Freeing it waits for the device.
struct FreeDevice {
  void operator()(void* memory) const;
};
using DeviceMemory = std::unique_ptr<char, FreeDevice>;
DeviceMemory AllocateDevice(int64_t bytes);

struct FreePinned {
  void operator()(void* memory) const;
};

// Host memory that kernels write through the same pointer. This is how they report an error
// without anybody waiting for the stream.
template <typename T>
using Pinned = std::unique_ptr<T, FreePinned>;

void* AllocatePinned(size_t bytes);

template <typename T>
Pinned<T> MakePinned() {
  static_assert(std::is_trivially_destructible_v<T>);
  return Pinned<T>(new (AllocatePinned(sizeof(T))) T{});
}

}  // namespace paddle_ext::gpu
