#include "kernels/gpu/norm/norm.h"
#include "kernels/gpu/norm/rows.cuh"
#include "kernels/gpu/shapes.h"

namespace paddle_ext::gpu {
namespace {

constexpr int kPacks = shapes::kForwardPacks;

template <typename T, bool kPlain>
__global__ void __launch_bounds__(kMostThreads,
                                  kPlain ? shapes::kForwardResident / kMostThreads : 1)
    NormForwardKernel(Matrix matrix, norm::Settings<RealOf<T>> settings, const T* x, Columns scale,
                      Columns bias, T* out) {
  using Real = RealOf<T>;
  using Share = Share<T, kPacks, kPlain>;
  const Team team = matrix.team;
  const int64_t index = int64_t{BlockIndex()} * team.count_in_block() + team.index_in_block();
  const bool active = index < matrix.rows;
  const int64_t begin = active ? index * matrix.width : 0;

  typename Share::Stored held;
  const auto add_up = [&](const auto& offsets) {
    std::array<Real, 2> sums{};
    Share::ForEach(matrix, active, [&](const Share& share) {
      held = share.Load(x + begin);
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        for (const Real d : offsets(share, held[pack].values(), pack)) {
          sums = {sums[0] + d, fma(d, d, sums[1])};
        }
      }
    });
    return sums;
  };
  const norm::Normalizer<Real> normalize = MeasureRow(team, settings, add_up).normalize;

  Share::ForEach(matrix, active, [&](const Share& share) {
    if (!kPlain && matrix.stretches > 1) held = share.Load(x + begin);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (!share.Has(pack)) break;
      const auto factors = share.Load(scale, pack, 1);
      const auto shifts = share.Load(bias, pack, -0.0);
      auto values = held[pack].values();
      for (size_t i = 0; i < values.size(); ++i) {
        const Real normalized = normalize.OfOffset(Offset(normalize.frame, values[i]));
        values[i] = fma(normalized, factors[i], shifts[i]);
      }
      share.Store(out + begin, pack, values);
    }
  });
}

}  // namespace

void Normalize(const norm::Forward& problem, const Scratch& scratch, Stream stream) {
  if (problem.x.size == 0) return;
  const auto [scale_room, bias_room] = Workspace::Build(scratch, stream, [&](Workspace* workspace) {
    return std::array{RoomToWiden(problem.scale, problem.x.element, workspace),
                      RoomToWiden(problem.bias, problem.x.element, workspace)};
  });
  const Columns scale = StageColumns(problem.scale, scale_room, stream);
  const Columns bias = StageColumns(problem.bias, bias_room, stream);
  VisitReals(problem.x, [&](auto* x) {
    using T = Native<std::remove_pointer_t<decltype(x)>>;
    const Matrix matrix = DealOut(problem, kPacks * kPackSize<T>, shapes::kForwardThreads,
                                  AreAligned(scale.data, bias.data, problem.out));
    Launch(matrix.plain() ? NormForwardKernel<T, true> : NormForwardKernel<T, false>,
           {Blocks(matrix.BlocksOfRows()), matrix.threads}, stream, matrix,
           SettingsOf<RealOf<T>>(problem), static_cast<const T*>(problem.x.data), scale, bias,
           static_cast<T*>(problem.out));
  });
}

}  // namespace paddle_ext::gpu
