#include "kernels/gpu/norm/launches.h"
#include "kernels/gpu/norm/rows.cuh"
#include "kernels/gpu/shapes.h"

namespace paddle_ext::gpu {
namespace {

constexpr int kPacks = shapes::kForwardPacks;

template <typename T, bool kPlain>
__global__ void __launch_bounds__(kMostThreads,
                                  kPlain ? shapes::kForwardResident / kMostThreads : 1)
    NormForwardKernel(Matrix matrix, norm::Settings<Widened<T>> settings, const T* x, Columns scale,
                      Columns bias, T* out) {
  using Real = Widened<T>;
  using Share = Share<T, kPacks, kPlain>;
  const Team team = matrix.team;
  const int64_t index = int64_t{BlockIndex()} * team.count_in_block() + team.index_in_block();
  const bool active = index < matrix.rows;
  const int64_t begin = active ? index * matrix.width : 0;

  typename Share::Stored held;
  const auto add_up = [&](const auto& offset) {
    std::array<Real, 2> sums{};
    Share::ForEach(matrix, active, [&](const Share& share) {
      held = share.Fetch(x + begin);
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        for (const Real d : offset(share, pack)) sums = {sums[0] + d, fma(d, d, sums[1])};
      }
    });
    return sums;
  };
  const auto first = add_up([&](const Share&, int pack) { return Widen(held[pack]); });
  const auto sum = [&](norm::Frame<Real> frame) {
    const auto sums =
        team.Sum(frame.changes_nothing() ? first : add_up([&](const Share& share, int pack) {
          return share.Offsets(frame, held, pack);
        }));
    return norm::Sums<Real>{sums[0], sums[1], 0, 0};
  };
  const norm::Normalizer<Real> normalize =
      norm::Measure(settings, sum, [&](bool again) { return team.Any(again); }).normalize;

  Share::ForEach(matrix, active, [&](const Share& share) {
    if (!kPlain && matrix.stretches > 1) held = share.Fetch(x + begin);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (!share.Has(pack)) break;
      auto values = share.Load(scale, pack, 1);
      const auto shifts = share.Load(bias, pack, -0.0);
      const auto offsets = Widen(held[pack]);
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] =
            fma(normalize.OfOffset(fma(offsets[i], normalize.frame.unit, -normalize.frame.shift)),
                values[i], shifts[i]);
      }
      share.Store(out + begin, pack, values);
    }
  });
}

}  // namespace

void LaunchNorm(const norm::Forward& problem, Columns scale, Columns bias, Stream stream) {
  VisitType(problem, [&](auto element) {
    using T = decltype(element);
    const Matrix matrix = DealOut(problem, kPacks * kPackSize<T>, shapes::kForwardThreads,
                                  AreAligned(scale.data, bias.data, problem.out));
    Launch(matrix.plain() ? NormForwardKernel<T, true> : NormForwardKernel<T, false>,
           {Blocks(matrix.BlocksOfRows()), matrix.threads}, stream, matrix,
           SettingsOf<Widened<T>>(problem), static_cast<const T*>(problem.x.data), scale, bias,
           static_cast<T*>(problem.out));
  });
}

}  // namespace paddle_ext::gpu
