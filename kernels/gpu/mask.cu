#include "kernels/gpu/mask.h"

#include "kernels/gpu/packs.cuh"
#include "kernels/gpu/tiles.h"

namespace paddle_ext::gpu {
namespace {

// Calls body(i) for this thread's share of its block's tile of [0, size).
template <typename Body>
__device__ void ForEachInTile(int64_t size, const Body& body) {
  const int64_t offset = BlockIndex() * kTileSize;
  const int count = TileSize(size, offset);
  for (int at = ThreadIndex(); at < count; at += kThreads) body(offset + at);
}

__device__ bool IsKept(const uint8_t* bits, int64_t i) {
  return ((bits[i >> 3] >> (i & 7)) & 1) != 0;
}

__global__ void __launch_bounds__(kThreads)
    PackMaskKernel(uint8_t* bits, const uint8_t* mask, int64_t size) {
  ForEachInTile((size + 7) / 8, [&](int64_t i) {
    unsigned byte = 0;
    for (int bit = 0; bit < 8 && 8 * i + bit < size; ++bit) {
      byte |= static_cast<unsigned>(mask[8 * i + bit] != 0) << bit;
    }
    bits[i] = static_cast<uint8_t>(byte);
  });
}

__global__ void __launch_bounds__(kThreads)
    UnpackMaskKernel(uint8_t* mask, const uint8_t* bits, int64_t size) {
  ForEachInTile(size, [&](int64_t i) { mask[i] = IsKept(bits, i) ? 1 : 0; });
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    ReplayDropoutKernel(T* to, const T* from, const uint8_t* bits, int64_t size, float factor) {
  ForEachInTile(
      size, [&](int64_t i) { to[i] = Narrow<T>(IsKept(bits, i) ? Widen(from[i]) * factor : 0); });
}

}  // namespace

void PackMask(uint8_t* bits, const uint8_t* mask, int64_t size, Stream stream) {
  Launch(PackMaskKernel, AddTiles(0, (size + 7) / 8), stream, bits, mask, size);
}

void UnpackMask(uint8_t* mask, const uint8_t* bits, int64_t size, Stream stream) {
  Launch(UnpackMaskKernel, AddTiles(0, size), stream, mask, bits, size);
}

void ReplayDropout(Span to, Span from, const uint8_t* bits, float keep, Stream stream) {
  const auto launch = [&](auto tag) {
    using T = decltype(tag);
    Launch(ReplayDropoutKernel<T>, AddTiles(0, to.size), stream, static_cast<T*>(to.data),
           static_cast<const T*>(from.data), bits, to.size, 1 / keep);
  };
  if (to.element == Element::kFloat16) {
    launch(__half{});
  } else if (to.element == Element::kBFloat16) {
    launch(__nv_bfloat16{});
  } else if (to.element == Element::kFloat32) {
    launch(float{});
  } else if (to.element == Element::kFloat64) {
    launch(double{});
  } else {
    Fail<TypeError>("only a dropout of floating-point numbers can be replayed");
  }
}

}  // namespace paddle_ext::gpu
