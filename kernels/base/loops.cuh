// The loops of loops.h, which describes them, on the GPU. Each call is one launch on `stream`. Its
// bits depend on neither the schedule nor where the arrays lie.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/base/inline.h"
#include "kernels/base/operands.h"
#include "kernels/gpu/places.cuh"
#include "kernels/gpu/team.cuh"

namespace paddle_ext {
namespace gpu {

template <typename Function, typename... Operands>
__global__ void __launch_bounds__(kThreads)
    ElementsKernel(int64_t size, Function function, Operands... operands) {
  constexpr int kCount = kPackSizeOf<Operands...>;
  TakePlaces<kCount>(size, (IsAligned(operands) && ...), [&](const auto& places) {
    MapPacks<kCount>(places, function, Hold<kCount>(places, operands)...);
  });
}

// One thread's view of a row. A team past the last row goes through the motions, with no columns.
struct Row {
  int64_t index;
  int64_t begin;
  int64_t width;
  Team team;
  bool stores;

  template <typename Function, typename... Operands>
  __device__ void Map(const Function& function, Operands... operands) const {
    constexpr int kCount = kPackSizeOf<Operands...>;
    ForEachPlace<kCount>(AreAligned(operands...), [&](Place place) {
      const std::array<Place, 1> places{place};
      MapPacks<kCount>(places, function, Hold<kCount>(places, operands)...);
    });
    __syncthreads();  // the next pass may overwrite an input, and deal out the columns otherwise
  }

  template <typename Real, typename Combine, typename Term, typename... Types>
  __device__ Real Reduce(Real neutral, const Combine& combine, const Term& term,
                         const Types*... inputs) const {
    constexpr int kCount = kPackSize<Types...>;
    Real own = neutral;
    const auto add = [&](int left, const auto&... held) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i < left) own = combine(own, term(held[i]...));
      }
    };
    ForEachPlace<kCount>(AreAligned(inputs...), [&](Place place) {
      add(place.left, Held<const Types*, kCount>::Start(inputs, place)...);
    });
    const Real total = team.Reduce(std::array<Real, 1>{own}, combine)[0];
    __syncthreads();  // as in Map, and so that the next reduction may begin
    return total;
  }

  template <typename Term, typename... Types>
  __device__ auto Sum(const Term& term, const Types*... inputs) const {
    using Real = decltype(term(RealOf<Types>{}...));
    return Reduce(Real{0}, [](Real a, Real b) { return a + b; }, term, inputs...);
  }

  template <typename T>
  __device__ void Store(T* to, RealOf<T> value) const {
    if (stores) *reinterpret_cast<Native<T>*>(to) = Narrow<Native<T>>(value);
  }

 private:
  template <int kCount, typename Body>
  __device__ void ForEachPlace(bool aligned, const Body& body) const {
    const int step = team.size() * kCount;
    for (int64_t at = int64_t{team.member()} * kCount; at < width; at += step) {
      const int left = static_cast<int>(std::min<int64_t>(width - at, kCount));
      body(Place{at, left, aligned && left == kCount});
    }
  }
};

// Unless it is told that two blocks are enough, the compiler spills registers to fit more.
template <typename Function>
__global__ void __launch_bounds__(kThreads, 2)
    RowsKernel(int64_t rows, int64_t width, Team team, Function function) {
  const int64_t index = int64_t{BlockIndex()} * team.count_in_block() + team.index_in_block();
  function(index < rows ? Row{index, index * width, width, team, team.member() == 0}
                        : Row{0, 0, 0, team, false});
}

}  // namespace gpu

template <typename Function, typename... Operands>
void ForEachElement(gpu::Stream stream, int64_t size, Function function, Operands... operands) {
  gpu::Launch(gpu::ElementsKernel<Function, Operands...>,
              gpu::BlocksOfPlaces<gpu::kPackSizeOf<Operands...>>(size), stream, size, function,
              operands...);
}

template <typename Function>
void ForEachRow(gpu::Stream stream, int64_t rows, int64_t width, Function function) {
  constexpr int kColumnsPerThread = 16;
  const gpu::Team team = gpu::Team::For(width, kColumnsPerThread, gpu::kThreads);
  gpu::Launch(gpu::RowsKernel<Function>,
              gpu::Blocks(gpu::CeilDiv(rows, gpu::kThreads / team.size())), stream, rows, width,
              team, function);
}

}  // namespace paddle_ext
