// The Row that a formula's code runs on, on the GPU. A team of threads takes a task, and its rows
// one after another.
#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include "kernels/formula/plan.h"
#include "kernels/gpu/formula/place.cuh"
#include "kernels/gpu/packs.cuh"
#include "kernels/gpu/shapes.h"
#include "kernels/gpu/team.cuh"
#include "kernels/gpu/tiles.h"

#define PADDLE_EXT_FORMULA __device__ __forceinline__

namespace paddle_ext::gpu {

// A kPlain row is for a Plan whose tensors are all of type T, in whole and aligned packs. Without
// the branches, it loads several packs of every input before it waits for one. The other kind takes
// any tensors that are computed in T. Both give the same bits.
template <typename T, bool kPlain>
struct FormulaRow {
  using Real = RealOf<T>;
  using Access = formula::Access;
  using View = formula::View;
  using Place = FormulaPlace<T, kPlain>;
  using Number = typename Place::Number;
  using Input = typename Place::Input;
  using Output = typename Place::Output;

  // Kahan's sum, as a thread may have millions of terms and most GPUs are slow with doubles.
  struct Sum {
    Team team;
    Real own = 0;
    Real excess = 0;

    __device__ __forceinline__ void Add(const Place& at, Number value) {
      at.ForEachSum(value, [&](Real sum) {
        const Real term = sum - excess;
        const Real next = own + term;
        excess = isfinite(next) ? (next - own) - term : 0;
        own = next;
      });
    }
    __device__ __forceinline__ Number Total() const { return TeamSum(team, own); }
  };

  struct Largest {
    Team team;
    Real own = -std::numeric_limits<Real>::infinity();

    __device__ static Real Larger(Real a, Real b) { return b > a || isnan(b) ? b : a; }
    __device__ __forceinline__ void Add(const Place& at, Number value) {
      for (int i = 0; i < Place::kCount; ++i) own = at.Has(i) ? Larger(own, value[i]) : own;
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
      Place::Visit(input.view, [&](const auto* data) { input.single = Widen(*data); });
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
    Place::Visit(output.view, [&](auto* data) {
      *data = Narrow<std::remove_pointer_t<decltype(data)>>(value[0]);
    });
  }

  // A thread has the same columns in every row, so rows that add to one slot do not race.
  template <typename Body>
  __device__ __forceinline__ void ForEachColumn(int size, const Body& body) const {
    const int64_t columns = exists ? plan.Columns(size, first_column) : 0;
    const int step = team.size() * Place::kLanes;
#pragma unroll 1
    for (int64_t at = team.member() * Place::kLanes; at < columns; at += step * Place::kPacks) {
      const int left = static_cast<int>(std::min<int64_t>(columns - at, 1 << 30));
      body(Place{at, left, step, plan.sizes[size]});
    }
  }

 private:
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

template <typename Formula>
constexpr int kPlainBlocks =
    Formula::kInputs + Formula::kOutputs <= shapes::kFormulaFewTensors ? shapes::kFormulaBlocks : 1;

// Unless it is told that one block is enough, ptxas spills registers to fit more.
template <typename Formula, typename T, bool kPlain>
__global__ void __launch_bounds__(kThreads, kPlain ? kPlainBlocks<Formula> : 1)
    FormulaKernel(const __grid_constant__ formula::Plan plan, Team team) {
  const int64_t task = int64_t{BlockIndex()} * team.count_in_block() + team.index_in_block();
  constexpr int kOperands = Formula::kInputs + Formula::kOutputs;
  const int run = static_cast<int>(plan.axes[plan.rank - 2].tile);
#pragma unroll 1
  for (int64_t first = 0; first < plan.rows_in_tile; first += run) {
    std::array<formula::View, kOperands> views;
    const formula::Position position = plan.Locate(task, first, views.data(), kOperands);
    const int rows = task < plan.tasks ? static_cast<int>(position.rows_left) : 0;
#pragma unroll 1
    for (int row = 0; row < run; ++row) {
      Formula::Compute(FormulaRow<T, kPlain>{plan, views.data(), views.data() + Formula::kInputs,
                                             position.first_column, row < rows, team});
#pragma unroll
      for (int i = 0; i < kOperands; ++i) views[i].data += plan.RowStep(i);
    }
  }
}

// A thread needs some hundred instructions to find its task, so it takes as many columns as leave
// enough threads. A row that is read several times must stay in the cache, which sets a lower
// limit.
inline Team TeamFor(const formula::Plan& plan) {
  const int64_t columns = plan.MostColumns();
  const bool has_passes = plan.axes[plan.rank - 1].tile == std::numeric_limits<int64_t>::max();
  const int64_t held =
      std::clamp<int64_t>(plan.tasks * columns / shapes::kFormulaThreads, kPlainColumns,
                          has_passes ? shapes::kFormulaRowColumns : shapes::kFormulaColumns);
  const Team coalesced = Team::For(columns, kPlainColumns, kWarpSize);
  return {
      std::max(coalesced.log_size, Team::For(columns, static_cast<int>(held), kThreads).log_size)};
}

template <typename Formula>
void LaunchFormula(const formula::Plan& plan, int device, Stream stream) {
  Check(cudaSetDevice(device), "select a GPU");  // this library has its own copy of CUDA's runtime
  auto* kernel =
      plan.is_double ? FormulaKernel<Formula, double, false> : FormulaKernel<Formula, float, false>;
  if (IsPlain(plan, Element::kFloat32)) kernel = FormulaKernel<Formula, float, true>;
  if (IsPlain(plan, Element::kFloat16)) kernel = FormulaKernel<Formula, __half, true>;
  if (IsPlain(plan, Element::kBFloat16)) kernel = FormulaKernel<Formula, __nv_bfloat16, true>;
  const Team team = TeamFor(plan);
  Launch(kernel, Blocks(CeilDiv(plan.tasks, kThreads / team.size())), stream, plan, team);
}

}  // namespace paddle_ext::gpu
