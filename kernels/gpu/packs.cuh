// Element-wise loops that move 128 bits at a time wherever the addresses allow.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "kernels/base/operands.h"
#include "kernels/gpu/launch.cuh"

namespace paddle_ext::gpu {

// CUDA's name for an element type.
template <typename T>
using Native =
    std::conditional_t<std::is_same_v<T, Float16>, __half,
                       std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat16, T>>;

template <typename T>
constexpr bool kIsHalf = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

// Enough elements for whole 128-bit accesses to arrays of all these types.
template <typename... Types>
constexpr int kPackSize = static_cast<int>(sizeof(uint4) / std::min({sizeof(Types)...}));

template <typename To, typename From>
__device__ To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

template <typename... Types>
__host__ __device__ bool AreAligned(const Types*... arrays) {
  return (reinterpret_cast<uintptr_t>(arrays) | ...) % sizeof(uint4) == 0;
}

template <typename T>
__device__ RealOf<T> Widen(T value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half2float(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __bfloat162float(value);
  } else {
    return value;
  }
}

template <typename T>
__device__ T Narrow(RealOf<T> value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

template <typename T, size_t kCount>
__device__ std::array<RealOf<T>, kCount> Widen(const std::array<T, kCount>& pack) {
  std::array<RealOf<T>, kCount> values;
  if constexpr (std::is_same_v<T, __nv_bfloat16> && kCount % 2 == 0) {
    // One instruction for each, where nvcc would take two.
    const auto pairs = BitCast<std::array<uint32_t, kCount / 2>>(pack);
    for (size_t i = 0; i < kCount; ++i) {
      values[i] = __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xFFFF0000U);
    }
  } else {
    for (size_t i = 0; i < kCount; ++i) values[i] = Widen(pack[i]);
  }
  return values;
}

template <typename T, size_t kCount>
__device__ std::array<T, kCount> Narrow(const std::array<RealOf<T>, kCount>& values) {
  std::array<T, kCount> pack;
  for (size_t i = 0; i < kCount; ++i) pack[i] = Narrow<T>(values[i]);
  return pack;
}

// kCount consecutive elements, at the same place in several arrays of global memory.
template <int kCount>
struct Cursor {
  template <typename T>
  using Pack = std::array<T, kCount>;

  int at;

  template <typename T>
  __device__ Pack<T> LoadRaw(const T* array) const {
    __builtin_assume(__isGlobal(array));  // not known of a pointer read from a table
    if constexpr (kCount == 1) {
      return {array[at]};
    } else {
      Words<T> words;
      const auto* source = reinterpret_cast<const uint4*>(array + at);
      for (size_t i = 0; i < words.size(); ++i) words[i] = source[i];
      return BitCast<Pack<T>>(words);
    }
  }

  template <typename T>
  __device__ void StoreRaw(T* array, const Pack<T>& pack) const {
    __builtin_assume(__isGlobal(array));
    if constexpr (kCount == 1) {
      array[at] = pack[0];
    } else {
      const auto words = BitCast<Words<T>>(pack);
      auto* target = reinterpret_cast<uint4*>(array + at);
      for (size_t i = 0; i < words.size(); ++i) target[i] = words[i];
    }
  }

  template <typename T>
  __device__ Pack<RealOf<T>> Load(const T* array) const {
    return Widen(LoadRaw(array));
  }

  template <typename T>
  __device__ void Store(T* array, const Pack<RealOf<T>>& pack) const {
    StoreRaw(array, Narrow<T>(pack));
  }

  template <typename T>
  __device__ void Fill(T* array, RealOf<T> value) const {
    Pack<RealOf<T>> pack;
    for (int i = 0; i < kCount; ++i) pack[i] = value;
    Store(array, pack);
  }

 private:
  template <typename T>
  using Words = std::array<uint4, sizeof(Pack<T>) / sizeof(uint4)>;
};

// A pack that waits in registers. As an array of halves, nvcc would shuffle it about as soon as it
// is loaded, and so wait for the load.
template <typename T, int kCount = kPackSize<T>>
struct Loaded {
  using Pack = std::array<T, kCount>;
  std::array<uint32_t, sizeof(Pack) / sizeof(uint32_t)> words;

  __device__ std::array<RealOf<T>, kCount> values() const { return Widen(BitCast<Pack>(words)); }
};

// The pack at `from`, of which the array has only the first `left` elements, or none. The others
// are zeros. `whole` promises that the pack is aligned, and not cut by the array's end.
template <int kCount, typename T>
__device__ Loaded<T, kCount> LoadPack(const T* from, int left, bool whole) {
  Loaded<T, kCount> loaded{};
  if (!whole) {
    std::array<T, kCount> pack{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < left) pack[i] = from[i];
    }
    loaded = BitCast<Loaded<T, kCount>>(pack);
  } else if (left > 0) {
    constexpr int kWords = sizeof(loaded) / sizeof(uint32_t);
    loaded.words = Cursor<kWords>{0}.LoadRaw(reinterpret_cast<const uint32_t*>(from));
  }
  return loaded;
}

template <typename T, size_t kCount>
__device__ void StorePack(T* to, const std::array<T, kCount>& pack, int left, bool whole) {
  if (!whole) {
#pragma unroll
    for (int i = 0; i < static_cast<int>(kCount); ++i) {
      if (i < left) to[i] = pack[i];
    }
  } else if (left > 0) {
    Cursor<kCount>{0}.StoreRaw(to, pack);
  }
}

// Starts to bring the 32 bytes around `address` into the L2 cache, and does not wait for them.
__device__ inline void Prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

// The block's threads share out `size` elements of `arrays`, and call body(cursor) for theirs. A
// thread gets the same elements in the same order however the arrays are aligned, so its sums do
// not depend on where a tensor lies. A body that only reads can have kInFlight packs on their way.
template <int kInFlight = 1, typename Body, typename... Types>
__device__ void ForEachPack(int size, const Body& body, const Types*... arrays) {
  constexpr int kCount = kPackSize<Types...>;
  constexpr int kStep = kThreads * kCount;
  const int packed = AreAligned(arrays...) ? size : 0;
  int at = ThreadIndex() * kCount;
  for (; kInFlight > 1 && at + (kInFlight - 1) * kStep + kCount <= packed;
       at += kInFlight * kStep) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) body(Cursor<kCount>{at + i * kStep});
  }
  for (; at + kCount <= packed; at += kStep) body(Cursor<kCount>{at});
  for (; at < size; at += kStep) {
#pragma unroll 1
    for (int i = at; i < at + kCount && i < size; ++i) body(Cursor<1>{i});
  }
}

// Calls visit(pointer) with the address of span[begin], in its type: float32 or a half type.
template <typename Visitor>
__device__ void VisitFloats(const Span& span, int64_t begin, const Visitor& visit) {
  if (span.element == Element::kFloat32) {
    visit(static_cast<float*>(span.data) + begin);
  } else if (span.element == Element::kFloat16) {
    visit(static_cast<__half*>(span.data) + begin);
  } else {
    visit(static_cast<__nv_bfloat16*>(span.data) + begin);
  }
}

// to = from * factor, by the whole block. They may be the same array.
template <typename To, typename From>
__device__ void ScaleTile(To* to, const From* from, int size, float factor) {
  const auto scale = [&](auto cursor) {
    auto values = cursor.Load(from);
    for (float& value : values) value *= factor;
    cursor.Store(to, values);
  };
  ForEachPack(size, scale, to, from);
}

template <typename T>
__device__ void FillTile(T* to, int size, float value) {
  ForEachPack(size, [&](auto cursor) { cursor.Fill(to, value); }, to);
}

}  // namespace paddle_ext::gpu
