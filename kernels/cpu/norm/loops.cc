#include "kernels/cpu/norm/loops.h"

#include <type_traits>

#include "kernels/cpu/lanes.h"
#include "kernels/norm/row.h"

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {
namespace {

// Longer rows are summed in pieces, so that rounding errors do not grow with the width.
constexpr int64_t kPiece = 4096;

// Without a gradient, only the first two sums are taken.
template <bool kWithGradient, typename T, typename Real = RealOf<T>>
norm::Sums<Real> SumPiece(const T* x, const T* out_grad, const Real* scale, int64_t begin,
                          int64_t size, norm::Frame<Real> frame) {
  LaneSum<Real> d_sum;
  LaneSum<Real> dd_sum;
  // NOLINTBEGIN(misc-const-correctness): they change if there is a gradient
  LaneSum<Real> g_sum;
  LaneSum<Real> gd_sum;
  // NOLINTEND(misc-const-correctness)
  ForEachVec<Real>(size, [&](Cursor c) {
    c.Prefetch(x + begin);
    const auto d = c.Present(frame.Offset(c.Load(x + begin)));
    d_sum.Add(c, d);
    dd_sum.Add(c, d * d);
    if constexpr (kWithGradient) {
      c.Prefetch(out_grad + begin);
      const auto g = c.Load(out_grad + begin) * c.Load(scale + begin);
      g_sum.Add(c, g);
      gd_sum.Add(c, g * d);
    }
  });
  return {d_sum.Total(), dd_sum.Total(), g_sum.Total(), gd_sum.Total()};
}

template <bool kWithGradient, typename T, typename Real = RealOf<T>>
norm::Row<Real> MeasureRow(const NormRows& rows, const T* x, const T* out_grad) {
  const auto* scale = static_cast<const Real*>(rows.scale);
  const auto sum = [&](norm::Frame<Real> frame) {
    norm::Sums<double> total{};
    for (int64_t begin = 0; begin < rows.width; begin += kPiece) {
      const int64_t size = rows.width - begin < kPiece ? rows.width - begin : kPiece;
      const auto piece = SumPiece<kWithGradient>(x, out_grad, scale, begin, size, frame);
      if (size == rows.width) return piece;
      total = {total.d + piece.d, total.dd + piece.dd, total.g + piece.g, total.gd + piece.gd};
    }
    return norm::Sums<Real>{static_cast<Real>(total.d), static_cast<Real>(total.dd),
                            static_cast<Real>(total.g), static_cast<Real>(total.gd)};
  };
  const norm::Settings<Real> settings{rows.centred, 1 / static_cast<Real>(rows.width),
                                      static_cast<Real>(rows.epsilon)};
  return norm::Measure(settings, sum, [](bool again) { return again; });
}

// While a row is written the next is fetched, so that the memory never idles.
template <typename T, typename Real = RealOf<T>>
[[gnu::flatten, gnu::noinline]] void ForwardRows(NormRows rows, const Real* bias, T* out) {
  const auto* scale = static_cast<const Real*>(rows.scale);
  const auto* x = static_cast<const T*>(rows.x.data);
  for (const T* end = x + rows.x.size; x < end; x += rows.width, out += rows.width) {
    const norm::Row<Real> row = MeasureRow<false, T>(rows, x, nullptr);
    ForEachVec<Real>(rows.width, [&](Cursor c) {
      c.Prefetch(x + rows.width, out);
      c.Store(out, row.normalize(c.Load(x)) * c.Load(scale) + c.Load(bias));
    });
  }
}

template <typename T, typename Real = RealOf<T>>
[[gnu::flatten, gnu::noinline]] void BackwardRows(NormRows rows, const T* out_grad, T* x_grad,
                                                  Real* column_sums) {
  const auto* scale = static_cast<const Real*>(rows.scale);
  for (int64_t begin = 0; begin < rows.x.size; begin += rows.width) {
    const T* x = static_cast<const T*>(rows.x.data) + begin;
    const norm::Row<Real> row = MeasureRow<true>(rows, x, out_grad + begin);
    ForEachVec<Real>(rows.width, [&](Cursor c) {
      c.Prefetch(x + rows.width, out_grad + begin + rows.width);
      const auto normalized = row.normalize(c.Load(x));
      const auto incoming = c.Load(out_grad + begin);
      if (x_grad != nullptr) {
        c.Prefetch(x_grad + begin);
        c.Store(x_grad + begin, row.Gradient(normalized, incoming * c.Load(scale)));
      }
      if (column_sums == nullptr) return;
      c.Store(column_sums, c.Load(column_sums) + incoming * normalized);
      if (!rows.centred) return;
      Real* bias_sums = column_sums + rows.width;
      c.Store(bias_sums, c.Load(bias_sums) + incoming);
    });
  }
}

void Forward(NormRows rows, const void* bias, void* out) {
  VisitReals(rows.x, [&](auto* x) {
    using T = std::remove_pointer_t<decltype(x)>;
    ForwardRows(rows, static_cast<const RealOf<T>*>(bias), static_cast<T*>(out));
  });
}

void Backward(NormRows rows, const void* out_grad, void* x_grad, void* column_sums) {
  VisitReals(rows.x, [&](auto* x) {
    using T = std::remove_pointer_t<decltype(x)>;
    BackwardRows(rows, static_cast<const T*>(out_grad), static_cast<T*>(x_grad),
                 static_cast<RealOf<T>*>(column_sums));
  });
}

}  // namespace

const NormLoops kNormLoops{Forward, Backward};

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL
