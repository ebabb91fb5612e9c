// The Row that a formula's code runs on, on the GPU. A team of threads takes a task, and its rows
// one after another. As on the CPU, a uniform branch at each access decides how a tensor is stored.
#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include "kernels/formula/plan.h"
#include "kernels/gpu/formula/value.cuh"
#include "kernels/gpu/packs.cuh"
#include "kernels/gpu/shapes.h"
#include "kernels/gpu/team.cuh"
#include "kernels/gpu/tiles.h"

#define PADDLE_EXT_FORMULA __device__ __forceinline__

namespace paddle_ext::gpu {

template <typename Real>
struct FormulaRow {
  using Access = formula::Access;
  using View = formula::View;
  using Number = Value<Real>;
  static constexpr int kCount = Number::kCount;

  struct Input {
    View view;
    Real single;
  };

  struct Output {
    View view;
    double sum;  // of this thread's columns

    __device__ bool wanted() const { return view.access != Access::kAbsent; }
  };

  struct Place {
    int64_t at;
    int count;
    int64_t size;

    __device__ __forceinline__ Number Load(const Input& input, int piece = 0) const {
      if (input.view.access == Access::kAbsent || input.view.access == Access::kSingle) {
        return input.single;
      }
      Number value;
      Visit(input.view, [&](const auto* data) { value.lanes = Read(data + at + piece * size); });
      return value;
    }

    __device__ __forceinline__ void Store(Output& output, Number value) const {
      Store(output, 0, value);
    }
    __device__ __forceinline__ void Store(Output& output, int piece, Number value) const {
      const int64_t index = at + piece * size;
      if (output.view.access == Access::kSingle) {
        output.sum += SumOf(value);
      } else if (output.wanted()) {
        if (output.view.access == Access::kAdded) value = value + Load({output.view, 0}, piece);
        Visit(output.view, [&](auto* data) { Write(data + index, value.lanes); });
      }
    }

    // To compute a value again costs a GPU less than to store it.
    __device__ void Keep(int /*kept*/, Number /*value*/) const {}
    template <typename Again>
    __device__ __forceinline__ Number Kept(int /*kept*/, const Again& compute) const {
      return compute();
    }

    __device__ __forceinline__ Real SumOf(Number value) const {
      Real sum = value[0];
      for (int i = 1; i < kCount; ++i) sum += i < count ? value[i] : 0;
      return sum;
    }

   private:
    template <typename T>
    struct alignas(sizeof(T) * kCount) Pack {
      std::array<T, kCount> items;
    };

    template <typename T>
    __device__ bool IsWhole(const T* data) const {
      return count == kCount && reinterpret_cast<uintptr_t>(data) % sizeof(Pack<T>) == 0;
    }

    // Missing lanes repeat the first.
    template <typename T>
    __device__ __forceinline__ std::array<Real, kCount> Read(const T* data) const {
      Pack<T> pack;
      if (IsWhole(data)) {
        pack = *reinterpret_cast<const Pack<T>*>(data);
      } else {
        for (int i = 0; i < kCount; ++i) pack.items[i] = data[i < count ? i : 0];
      }
      return Widen(pack.items);
    }

    template <typename T>
    __device__ __forceinline__ void Write(T* data, const std::array<Real, kCount>& values) const {
      const Pack<T> pack{Narrow<T>(values)};
      if (IsWhole(data)) {
        *reinterpret_cast<Pack<T>*>(data) = pack;
        return;
      }
      for (int i = 0; i < kCount; ++i) {
        if (i < count) data[i] = pack.items[i];
      }
    }
  };

  // Kahan's sum, as a thread may have millions of terms and most GPUs are slow with doubles.
  struct Sum {
    Team team;
    Real own = 0;
    Real excess = 0;

    __device__ __forceinline__ void Add(const Place& at, Number value) {
      const Real term = at.SumOf(value) - excess;
      const Real next = own + term;
      excess = isfinite(next) ? (next - own) - term : 0;
      own = next;
    }
    __device__ __forceinline__ Number Total() const { return TeamSum(team, own); }
  };

  struct Largest {
    Team team;
    Real own = -std::numeric_limits<Real>::infinity();

    __device__ static Real Larger(Real a, Real b) { return b > a || isnan(b) ? b : a; }
    __device__ __forceinline__ void Add(const Place& at, Number value) {
      for (int i = 0; i < kCount; ++i) own = i < at.count ? Larger(own, value[i]) : own;
    }
    __device__ __forceinline__ Number Total() const {
      // Adding zero hides which of +0 and -0 came first.
      return Reduce(team, own + 0, [](Real a, Real b) { return Larger(a, b); });
    }
  };

  const formula::Plan& plan;
  const View* inputs;
  const View* outputs;
  int64_t first_column;
  bool exists;  // if not, the team goes through the motions, to keep in step with its block
  Team team;

  __device__ Number Attribute(int index) const { return plan.attributes[index]; }
  __device__ Number Size(int size) const { return static_cast<double>(plan.sizes[size]); }
  __device__ Sum StartSum() const { return {team}; }
  __device__ Largest StartLargest() const { return {team}; }

  __device__ int KeptAt(int index) const { return index; }

  __device__ __forceinline__ Input InputAt(int index, bool is_needed = true) const {
    Input input{is_needed ? inputs[index] : View{}, 0};
    if (exists && input.view.access == Access::kSingle) {
      Visit(input.view, [&](const auto* data) { input.single = Widen(*data); });
    }
    return input;
  }
  __device__ __forceinline__ Output OutputAt(int index) const { return {outputs[index], 0}; }

  __device__ __forceinline__ void Finish(const Output& output) const {
    if (output.view.access != Access::kSingle) return;
    const Real total = TeamSum(team, static_cast<Real>(output.sum));
    if (exists && team.member() == 0) *reinterpret_cast<Real*>(output.view.data) += total;
  }

  // For a tensor with one number for each row.
  __device__ Number Load(const Input& input) const { return input.single; }
  __device__ __forceinline__ void Store(const Output& output, Number value) const {
    if (!exists || !output.wanted() || team.member() != 0) return;
    Visit(output.view,
          [&](auto* data) { *data = Narrow<std::remove_pointer_t<decltype(data)>>(value[0]); });
  }

  // A thread has the same columns in every row, so rows that add to one slot do not race.
  template <typename Body>
  __device__ __forceinline__ void ForEachColumn(int size, const Body& body) const {
    const int64_t columns = exists ? plan.Columns(size, first_column) : 0;
    const int step = team.size() * kCount;
#pragma unroll 1
    for (int64_t at = int64_t{team.member()} * kCount; at < columns; at += step) {
      body(Place{at, static_cast<int>(std::min<int64_t>(columns - at, +kCount)), plan.sizes[size]});
    }
  }

 private:
  template <typename Visitor>
  __device__ __forceinline__ static void Visit(View view, const Visitor& visit) {
    if constexpr (sizeof(Real) == 4) {
      if (view.element == Element::kFloat16) return visit(reinterpret_cast<__half*>(view.data));
      if (view.element == Element::kBFloat16) {
        return visit(reinterpret_cast<__nv_bfloat16*>(view.data));
      }
    }
    visit(reinterpret_cast<Real*>(view.data));
  }

  template <typename Combine>
  __device__ __forceinline__ static Real Reduce(Team team, Real own, const Combine& combine) {
    const Real total = team.Reduce(std::array<Real, 1>{own}, combine)[0];
    if (team.size() > kWarpSize) __syncthreads();  // so that the next one may begin
    return total;
  }
  __device__ __forceinline__ static Real TeamSum(Team team, Real own) {
    return Reduce(team, own, [](Real a, Real b) { return a + b; });
  }
};

// Unless it is told that one block is enough, ptxas spills registers to fit more.
template <typename Formula, typename Real>
__global__ void __launch_bounds__(kThreads, 1)
    FormulaKernel(const __grid_constant__ formula::Plan plan, Team team) {
  const int64_t task = int64_t{BlockIndex()} * team.count_in_block() + team.index_in_block();
#pragma unroll 1
  for (int64_t row = 0; row < plan.rows_in_tile; ++row) {
    std::array<formula::View, Formula::kInputs + Formula::kOutputs> views;
    const formula::Position position =
        plan.Locate(task, row, views.data(), static_cast<int>(views.size()));
    Formula::Compute(FormulaRow<Real>{plan, views.data(), views.data() + Formula::kInputs,
                                      position.first_column,
                                      task < plan.tasks && position.rows_left > 0, team});
  }
}

template <typename Formula>
void LaunchFormula(const formula::Plan& plan, int device, Stream stream) {
  Check(cudaSetDevice(device), "select a GPU");  // this library has its own copy of CUDA's runtime
  // Where rows take turns there are fewer tasks, so each gets more threads.
  const int held = plan.rows_in_tile > 1 ? Value<float>::kCount : shapes::kFormulaColumns;
  const Team team = Team::For(plan.MostColumns(), held, kThreads);
  Launch(plan.is_double ? FormulaKernel<Formula, double> : FormulaKernel<Formula, float>,
         Blocks(CeilDiv(plan.tasks, kThreads / team.size())), stream, plan, team);
}

}  // namespace paddle_ext::gpu
