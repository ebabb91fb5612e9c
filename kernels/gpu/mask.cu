#include "kernels/gpu/mask.h"

#include "kernels/gpu/packs.cuh"
#include "kernels/gpu/shapes.h"
#include "kernels/gpu/tiles.h"

namespace paddle_ext::gpu {
namespace {

constexpr int kPacks = shapes::kMaskPacks;
constexpr int kMaskPack = kPackSize<uint8_t>;
using MaskWords = std::array<uint32_t, kMaskPack / sizeof(uint32_t)>;
// A product with this moves four neighbouring bits a byte apart, or back.
constexpr uint32_t kSevenApart = 1 << 21 | 1 << 14 | 1 << 7 | 1;

template <typename T>
constexpr int kBlockSize = kThreads * kPacks * kPackSize<T>;

// A pack of elements, of which the tensor has the first `left`.
struct Place {
  int64_t at;
  int left;
  bool whole;
};

// Calls write(place, read(place)) for each of this thread's packs of `arrays`, reading all first.
template <typename Read, typename Write, typename T, typename... Others>
__device__ void Transform(int64_t size, const Read& read, const Write& write, const T* array,
                          const Others*... others) {
  const int64_t begin = int64_t{BlockIndex()} * kBlockSize<T>;
  const int left = static_cast<int>(std::min<int64_t>(size - begin, int{kBlockSize<T>}));
  const auto place = [&](int pack, bool whole) {
    const int at = (pack * kThreads + ThreadIndex()) * kPackSize<T>;
    return Place{begin + at, whole ? kPackSize<T> : left - at, whole};
  };
  if (left < kBlockSize<T> || !AreAligned(array, others...)) {
#pragma unroll 1
    for (int pack = 0; pack < kPacks; ++pack) write(place(pack, false), read(place(pack, false)));
    return;
  }
  std::array<decltype(read(Place{})), kPacks> values;
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) values[pack] = read(place(pack, true));
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) write(place(pack, true), values[pack]);
}

// The bits of a pack of kCount elements, the first one lowest.
template <int kCount>
__device__ uint32_t ReadBits(const uint8_t* bits, Place place) {
  const uint32_t low = place.left > 0 ? bits[place.at >> 3] >> (place.at & 7) : 0;
  return kCount > 8 && place.left > 8 ? low | bits[(place.at >> 3) + 1] << 8 : low;
}

__global__ void __launch_bounds__(kThreads)
    PackMaskKernel(uint8_t* bits, const uint8_t* mask, int64_t size) {
  const auto read = [&](Place place) {
    return LoadPack<kMaskPack>(mask + place.at, place.left, place.whole).words;
  };
  const auto write = [&](Place place, const MaskWords& words) {
    uint32_t packed = 0;
    for (size_t i = 0; i < words.size(); ++i) {
      // The top bit of each byte that is not zero.
      const uint32_t tops = (((words[i] & 0x7F7F7F7FU) + 0x7F7F7F7FU) | words[i]) & 0x80808080U;
      packed |= tops * kSevenApart >> 28 << 4 * i;
    }
    if (place.left > 0) bits[place.at >> 3] = static_cast<uint8_t>(packed);
    if (place.left > 8) bits[(place.at >> 3) + 1] = static_cast<uint8_t>(packed >> 8);
  };
  Transform(size, read, write, mask);
}

__global__ void __launch_bounds__(kThreads)
    UnpackMaskKernel(uint8_t* mask, const uint8_t* bits, int64_t size) {
  const auto read = [&](Place place) { return ReadBits<kMaskPack>(bits, place); };
  const auto write = [&](Place place, uint32_t packed) {
    MaskWords words;
    for (size_t i = 0; i < words.size(); ++i) {
      words[i] = (packed >> 4 * i & 0xF) * kSevenApart & 0x01010101U;
    }
    StorePack(mask + place.at, BitCast<std::array<uint8_t, kMaskPack>>(words), place.left,
              place.whole);
  };
  Transform(size, read, write, mask);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    ReplayDropoutKernel(T* to, const T* from, const uint8_t* bits, int64_t size, float factor) {
  constexpr int kCount = kPackSize<T>;
  struct Masked {
    Loaded<T> pack;
    uint32_t kept;
  };
  const auto read = [&](Place place) {
    return Masked{LoadPack<kCount>(from + place.at, place.left, place.whole),
                  ReadBits<kCount>(bits, place)};
  };
  const auto write = [&](Place place, const Masked& masked) {
    auto values = masked.pack.values();
    for (int i = 0; i < kCount; ++i)
      values[i] = (masked.kept >> i & 1) != 0 ? values[i] * factor : 0;
    StorePack(to + place.at, Narrow<T>(values), place.left, place.whole);
  };
  Transform(size, read, write, to, from);
}

template <typename T>
int BlocksFor(int64_t size) {
  return Blocks(CeilDiv(size, kBlockSize<T>));
}

}  // namespace

void PackMask(uint8_t* bits, const uint8_t* mask, int64_t size, Stream stream) {
  Launch(PackMaskKernel, BlocksFor<uint8_t>(size), stream, bits, mask, size);
}

void UnpackMask(uint8_t* mask, const uint8_t* bits, int64_t size, Stream stream) {
  Launch(UnpackMaskKernel, BlocksFor<uint8_t>(size), stream, mask, bits, size);
}

void ReplayDropout(Span to, Span from, const uint8_t* bits, float keep, Stream stream) {
  const auto launch = [&](auto tag) {
    using T = decltype(tag);
    Launch(ReplayDropoutKernel<T>, BlocksFor<T>(to.size), stream, static_cast<T*>(to.data),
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
