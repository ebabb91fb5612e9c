#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>

namespace paddle_ext::gpu {

struct FreePinned {
  void operator()(void* memory) const;
};

// Host memory that kernels write through the same pointer. This is how they report an error
// without anybody waiting for the stream. Freeing it waits for the device.
template <typename T>
using Pinned = std::unique_ptr<T, FreePinned>;

void* AllocatePinned(size_t bytes);

template <typename T>
Pinned<T> MakePinned() {
  static_assert(std::is_trivially_destructible_v<T>);
  return Pinned<T>(new (AllocatePinned(sizeof(T))) T{});
}

}  // namespace paddle_ext::gpu
