// Memory that outlives a call. Freeing it waits for the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <type_traits>

namespace paddle_ext::gpu {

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
