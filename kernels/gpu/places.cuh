// The GPU's side of kernels/base/loops.cuh: which packs a thread takes, and how it holds them.
#pragma once

#include <algorithm>
#include <array>
#include <type_traits>

#include "kernels/base/operands.h"
#include "kernels/gpu/packs.cuh"
#include "kernels/gpu/shapes.h"
#include "kernels/gpu/tiles.h"

namespace paddle_ext::gpu {

// A pack of elements, of which the tensor has the first `left`.
struct Place {
  int64_t at;
  int left;
  bool whole;
};

template <int kCount>
int BlocksOfPlaces(int64_t size) {
  return Blocks(CeilDiv(size, int64_t{kThreads} * shapes::kElementPacks * kCount));
}

// Calls body(places) with arrays of this thread's packs of kCount elements, in a grid of
// BlocksOfPlaces. Nearly always that is one call, so that all loads can be on their way together.
template <int kCount, typename Body>
__device__ void TakePlaces(int64_t size, bool aligned, const Body& body) {
  constexpr int kPacks = shapes::kElementPacks;
  constexpr int kBlockSize = kThreads * kPacks * kCount;
  const int64_t begin = int64_t{BlockIndex()} * kBlockSize;
  const int left = static_cast<int>(std::min<int64_t>(size - begin, int{kBlockSize}));
  const auto place = [&](int pack, bool whole) {
    const int at = (pack * kThreads + ThreadIndex()) * kCount;
    return Place{begin + at, whole ? kCount : left - at, whole};
  };
  if (left < kBlockSize || !aligned) {
#pragma unroll 1
    for (int pack = 0; pack < kPacks; ++pack) body(std::array<Place, 1>{place(pack, false)});
    return;
  }
  std::array<Place, kPacks> places;
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) places[pack] = place(pack, true);
  body(places);
}

template <size_t kPacks, typename Read>
__device__ auto ReadAll(const std::array<Place, kPacks>& places, const Read& read) {
  std::array<decltype(read(Place{})), kPacks> values;
#pragma unroll
  for (size_t pack = 0; pack < kPacks; ++pack) values[pack] = read(places[pack]);
  return values;
}

// The bits of a pack of kCount elements, the first one lowest.
template <int kCount>
__device__ uint32_t ReadBits(const uint8_t* bits, Place place) {
  const uint32_t low = place.left > 0 ? bits[place.at >> 3] >> (place.at & 7) : 0;
  return kCount > 8 && place.left > 8 ? low | bits[(place.at >> 3) + 1] << 8 : low;
}

// One pack of an operand, in registers. An output is in memory after Finish.
template <typename Operand, int kCount>
struct Held;

template <typename T, int kCount>
struct Held<const T*, kCount> {
  Loaded<Native<T>, kCount> loaded;

  __device__ static Held Start(const T* array, Place place) {
    const auto* from = reinterpret_cast<const Native<T>*>(array) + place.at;
    return {LoadPack<kCount>(from, place.left, place.whole)};
  }
  __device__ RealOf<T> operator[](int i) const { return loaded.values()[i]; }
  __device__ void Finish(Place /*place*/) const {}
};

template <typename T, int kCount>
struct Held<T*, kCount> {
  Native<T>* array;
  std::array<RealOf<T>, kCount> values;

  __device__ static Held Start(T* array, Place /*place*/) {
    return {reinterpret_cast<Native<T>*>(array), {}};
  }
  __device__ RealOf<T>& operator[](int i) { return values[i]; }
  __device__ void Finish(Place place) const {
    StorePack(array + place.at, Narrow<Native<T>>(values), place.left, place.whole);
  }
};

template <int kCount>
struct Held<Bits, kCount> {
  uint32_t flags;

  __device__ static Held Start(Bits bits, Place place) {
    return {ReadBits<kCount>(bits.bytes, place)};
  }
  __device__ bool operator[](int i) const { return (flags >> i & 1) != 0; }
  __device__ void Finish(Place /*place*/) const {}
};

// Bits are read by the byte, so they have no say in these two.
template <typename... Operands>
constexpr int kPackSizeOf = kPackSize<
    std::conditional_t<std::is_pointer_v<Operands>, std::remove_pointer_t<Operands>, uint4>...>;

__device__ inline bool IsAligned(const void* array) { return AreAligned(array); }
__device__ inline bool IsAligned(Bits /*bits*/) { return true; }

template <int kCount, size_t kPacks, typename Operand>
__device__ auto Hold(const std::array<Place, kPacks>& places, Operand operand) {
  return ReadAll(places, [&](Place place) { return Held<Operand, kCount>::Start(operand, place); });
}

// `held` is what Hold returns for each operand. Elements past the end are zeros, and not stored.
template <int kCount, size_t kPacks, typename Function, typename... Packs>
__device__ void MapPacks(const std::array<Place, kPacks>& places, const Function& function,
                         Packs... held) {
#pragma unroll
  for (size_t pack = 0; pack < kPacks; ++pack) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) function(held[pack][i]...);
    (held[pack].Finish(places[pack]), ...);
  }
}

}  // namespace paddle_ext::gpu
