// The threads that share one row. Their number is a power of two, from one thread to a whole block.
#pragma once

#include <array>

#include "kernels/gpu/launch.cuh"

namespace paddle_ext::gpu {

// All teams of a block must make the same calls, so one without a row goes through the motions.
struct Team {
  int log_size;

  // The smallest that covers `width` columns with `held` for each member, up to `most` threads.
  static constexpr Team For(int64_t width, int held, int most) {
    Team team{0};
    while (team.size() < most && int64_t{team.size()} * held < width) ++team.log_size;
    return team;
  }

  constexpr int size() const { return 1 << log_size; }
  __device__ int member() const { return ThreadIndex() & (size() - 1); }
  __device__ int index_in_block() const { return ThreadIndex() >> log_size; }
  __device__ int count_in_block() const { return static_cast<int>(blockDim.x) >> log_size; }

  // Adds each of `values` over the team, always in the same order. All members get the same totals.
  // A call of Any, or a barrier, must come between two of these.
  template <typename Real, size_t kCount>
  __device__ std::array<Real, kCount> Sum(std::array<Real, kCount> values) const {
    return Reduce(values, [](Real a, Real b) { return a + b; });
  }

  // The same with another symmetric operation.
  template <typename Real, size_t kCount, typename Combine>
  __device__ std::array<Real, kCount> Reduce(std::array<Real, kCount> values,
                                             const Combine& combine) const {
    struct alignas(sizeof(Real) * 2) Slot {
      std::array<Real, kCount> values;
    };
    __shared__ std::array<Slot, kMostThreads / kWarpSize> warp_sums;
    CombineLanes<kWarpSize>(&values, size(), combine);
    if (size() <= kWarpSize) return values;

    const int warp = ThreadIndex() / kWarpSize;
    const int warps = size() / kWarpSize;
    if (ThreadIndex() % kWarpSize == 0) warp_sums[warp].values = values;
    __syncthreads();
    values = warp_sums[(warp & -warps) + (ThreadIndex() & (warps - 1))].values;
    CombineLanes<kMostThreads / kWarpSize>(&values, warps, combine);
    return values;
  }

  // Whether any of the teams that Sum keeps in step has voted.
  __device__ bool Any(bool vote) const {
    return (size() <= kWarpSize ? __any_sync(~0U, vote) : __syncthreads_or(vote)) != 0;
  }

 private:
  // Within each run of `lanes` lanes.
  template <int kMostLanes, typename Values, typename Combine>
  __device__ static void CombineLanes(Values* values, int lanes, const Combine& combine) {
#pragma unroll
    for (int distance = 1; distance < kMostLanes; distance *= 2) {
      if (distance >= lanes) break;
      for (auto& value : *values) value = combine(value, __shfl_xor_sync(~0U, value, distance));
    }
  }
};

// Team::Sum over a whole block of kThreads.
template <size_t kCount>
__device__ std::array<double, kCount> BlockSum(std::array<double, kCount> values) {
  constexpr Team kBlock = Team::For(kThreads, 1, kThreads);
  return kBlock.Sum(values);
}

}  // namespace paddle_ext::gpu
