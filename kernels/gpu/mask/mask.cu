#include "kernels/gpu/mask/mask.h"

#include "kernels/base/loops.cuh"
#include "kernels/mask/dropout.h"

namespace paddle_ext::gpu {
namespace {

constexpr int kMaskPack = kPackSize<uint8_t>;
using MaskWords = std::array<uint32_t, kMaskPack / sizeof(uint32_t)>;
// A product with this moves four neighbouring bits a byte apart, or back.
constexpr uint32_t kSevenApart = 1 << 21 | 1 << 14 | 1 << 7 | 1;

// Calls write(place, read(place)) for each of this thread's packs of `mask`, reading all first.
template <typename Read, typename Write>
__device__ void Transform(int64_t size, const Read& read, const Write& write, const uint8_t* mask) {
  TakePlaces<kMaskPack>(size, AreAligned(mask), [&](const auto& places) {
    const auto values = ReadAll(places, read);
#pragma unroll
    for (size_t pack = 0; pack < places.size(); ++pack) write(places[pack], values[pack]);
  });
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

}  // namespace

void PackMask(uint8_t* bits, const uint8_t* mask, int64_t size, Stream stream) {
  Launch(PackMaskKernel, BlocksOfPlaces<kMaskPack>(size), stream, bits, mask, size);
}

void UnpackMask(uint8_t* mask, const uint8_t* bits, int64_t size, Stream stream) {
  Launch(UnpackMaskKernel, BlocksOfPlaces<kMaskPack>(size), stream, mask, bits, size);
}

void ReplayDropout(Span to, Span from, const uint8_t* bits, float keep, Stream stream) {
  if (IsInteger(to.element) || to.element == Element::kByte) {
    Fail<TypeError>("only a dropout of floating-point numbers can be replayed");
  }
  VisitReals(to, [&](auto* out) {
    using T = std::remove_pointer_t<decltype(out)>;
    ForEachElement(stream, to.size, mask::Replay</*kDivides=*/false>(keep), out,
                   static_cast<const T*>(from.data), Bits{bits});
  });
}

}  // namespace paddle_ext::gpu
