#include <algorithm>
#include <functional>
#include <numeric>

#include "kernels/base/operands.h"
#include "kernels/gpu/formula/run.h"
#include "kernels/gpu/packs.cuh"
#include "kernels/gpu/shapes.h"
#include "kernels/gpu/team.cuh"
#include "kernels/gpu/tiles.h"

namespace paddle_ext::gpu {
namespace {

constexpr int kTermsOfThread = 16;

formula::Tiling TilingOf(const formula::Call& call) {
  int64_t largest = 0;
  for (const formula::Array& input : call.inputs) {
    largest = std::max(largest, std::accumulate(input.dims.begin(), input.dims.end(), int64_t{1},
                                                std::multiplies<>()));
  }
  const int64_t spare = largest / kTermsOfThread / shapes::kFormulaThreads;
  return {/*columns=*/int64_t{kThreads} * kTermsOfThread, shapes::kFormulaTasks,
          /*narrow_rows=*/std::clamp<int64_t>(spare, 1, shapes::kFormulaRows)};
}

// A team for each element of the output.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    AddSlotsKernel(T* output, int64_t size, const RealOf<T>* slots, int64_t count, Team team) {
  const int64_t index = int64_t{BlockIndex()} * team.count_in_block() + team.index_in_block();
  double own = 0;
  for (int64_t slot = team.member(); index < size && slot < count; slot += team.size()) {
    own += slots[slot * size + index];
  }
  const double total = team.Sum(std::array<double, 1>{own})[0];
  if (index < size && team.member() == 0) output[index] = Narrow<T>(static_cast<RealOf<T>>(total));
}

void Finish(const formula::Total& total, Stream stream) {
  const Team team = Team::For(total.count, kTermsOfThread, kThreads);
  const int64_t size = total.output.size;
  VisitReals(total.output, [&](auto* output) {
    using T = Native<std::remove_pointer_t<decltype(output)>>;
    Launch(AddSlotsKernel<T>, Blocks(CeilDiv(size, kThreads / team.size())), stream,
           reinterpret_cast<T*>(output), size, static_cast<const RealOf<T>*>(total.slots.data),
           total.count, team);
  });
}

}  // namespace

void RunFormula(FormulaLauncher launch, const formula::Call& call, const Scratch& scratch,
                Stream stream) {
  formula::Schedule schedule(call, TilingOf(call));
  if (schedule.scratch_bytes() > 0) schedule.UseScratch(scratch(schedule.scratch_bytes()).data);
  for (const formula::Total& total : schedule.totals()) {
    if (total.slots.size == 0) continue;
    Check(cudaMemsetAsync(total.slots.data, 0, total.slots.bytes(), stream), "zero a gradient");
  }
  launch(schedule.plan(), CurrentDevice(), stream);
  for (const formula::Total& total : schedule.totals()) {
    if (total.slots.data != total.output.data) Finish(total, stream);
  }
}

}  // namespace paddle_ext::gpu
