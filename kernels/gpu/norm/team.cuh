// The threads that share one row: a warp if the row fits its registers, and otherwise a block.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/gpu/block_sum.cuh"
#include "kernels/gpu/packs.cuh"

namespace paddle_ext::gpu {

// How many 128-bit packs of a row each thread keeps in registers.
constexpr int kHeldPacks = 4;

struct Matrix {
  int64_t rows;
  int64_t width;
  int team_size;
  bool packed;
};

template <int kCount, typename T>
__device__ std::array<T, kCount> LoadPack(const T* array) {
  return Cursor<kCount>{0}.LoadRaw(array);
}

template <typename T, size_t kCount>
__device__ void StorePack(T* array, const std::array<Widened<T>, kCount>& values) {
  Cursor<kCount>{0}.Store(array, values);
}

__device__ inline int64_t RowOfThread(const Matrix& matrix) {
  if (matrix.team_size == kThreads) return BlockIndex();
  return int64_t{BlockIndex()} * (kThreads / kWarpSize) + ThreadIndex() / kWarpSize;
}

// Adds each of `values` over the team, always in the same order. All its threads get the totals.
template <typename Real, size_t kCount>
__device__ std::array<Real, kCount> TeamSum(const Matrix& matrix, std::array<Real, kCount> values) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ std::array<std::array<Real, kCount>, kWarps> warp_sums;
  for (Real& value : values) value = WarpSum(value);
  if (matrix.team_size == kWarpSize) return values;

  if (ThreadIndex() % kWarpSize == 0) warp_sums[ThreadIndex() / kWarpSize] = values;
  __syncthreads();
  values = warp_sums[0];
  for (int warp = 1; warp < kWarps; ++warp) {
    for (size_t i = 0; i < kCount; ++i) values[i] += warp_sums[warp][i];
  }
  __syncthreads();  // the row may be summed again
  return values;
}

template <typename T, size_t kCount, size_t kArrays>
using Packs = std::array<std::array<T, kCount>, kArrays>;

// One thread's part of the same row in several arrays. The first packs are read once and held, and
// any others are read again at each visit.
template <typename T, size_t kArrays>
class Share {
 public:
  __device__ Share(const Matrix& matrix, const std::array<const T*, kArrays>& rows)
      : rows_(rows),
        width_(matrix.width),
        packed_(matrix.packed),
        first_((ThreadIndex() & (matrix.team_size - 1)) * kCount),
        step_(matrix.team_size * kCount) {
#pragma unroll
    for (int i = 0; i < kHeldPacks; ++i) {
      const int at = first_ + i * step_;
      if (packed_ && at < width_) held_[i] = BitCast<Words>(Read<kCount>(at));
    }
  }

  // Calls body(column, packs), with a pack for each array. The elements and their order are the
  // same whether or not they come in whole packs.
  template <typename Body>
  __device__ void ForEach(const Body& body) const {
    // Unrolled, this takes twice the registers.
    int64_t at = first_;
#pragma unroll 1
    for (int64_t turn = 0; at < width_; ++turn, at += step_) {
      if (packed_) {
        body(at, turn < kHeldPacks ? Held(static_cast<int>(turn)) : Read<kCount>(at));
        continue;
      }
#pragma unroll 1
      for (int64_t i = at; i < at + kCount && i < width_; ++i) body(i, Read<1>(i));
    }
  }

 private:
  static constexpr int kCount = kPackSize<T>;
  template <int kSize>
  using Packs = gpu::Packs<T, kSize, kArrays>;
  using Words = std::array<uint32_t, sizeof(Packs<kCount>) / sizeof(uint32_t)>;

  // Registers cannot be indexed, only selected.
  __device__ Packs<kCount> Held(int index) const {
    Words words = held_[0];
#pragma unroll
    for (int i = 1; i < kHeldPacks; ++i) {
      for (size_t j = 0; j < words.size(); ++j) words[j] = index == i ? held_[i][j] : words[j];
    }
    return BitCast<Packs<kCount>>(words);
  }

  template <int kSize>
  __device__ Packs<kSize> Read(int64_t at) const {
    Packs<kSize> packs;
    for (size_t i = 0; i < kArrays; ++i) packs[i] = LoadPack<kSize>(rows_[i] + at);
    return packs;
  }

  std::array<const T*, kArrays> rows_;
  int64_t width_;
  bool packed_;
  int first_;
  int step_;
  std::array<Words, kHeldPacks> held_{};
};

}  // namespace paddle_ext::gpu
