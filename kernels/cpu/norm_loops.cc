#include "kernels/cpu/norm_loops.h"

#include <type_traits>

#include "kernels/cpu/lanes.h"
#include "kernels/norm/row.h"

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {
namespace {

template <typename T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Longer rows are summed in pieces, so that rounding errors do not grow with the width.
constexpr int64_t kPiece = 4096;

// Without a gradient, only the first two sums are taken.
template <bool kCentred, bool kWithGradient, typename T, typename Real = RealOf<T>>
norm::Sums<Real> SumPiece(const T* x, const T* out_grad, const Real* scale, int64_t begin,
                          int64_t size, norm::Frame<Real> frame) {
  LaneSum<Real> d_sum;
  LaneSum<Real> dd_sum;
  LaneSum<Real> g_sum;
  LaneSum<Real> gd_sum;
  ForEachVec<Real>(size, [&](Cursor c) {
    const auto d = c.Present(frame.Offset(c.Load(x + begin)));
    if constexpr (kCentred) d_sum.Add(c, d);
    dd_sum.Add(c, d * d);
    if constexpr (kWithGradient) {
      const auto g = c.Load(out_grad + begin) * c.Load(scale + begin);
      if constexpr (kCentred) g_sum.Add(c, g);
      gd_sum.Add(c, g * d);
    }
  });
  return {d_sum.Total(), dd_sum.Total(), g_sum.Total(), gd_sum.Total()};
}

template <bool kCentred, bool kWithGradient, typename T, typename Real = RealOf<T>>
norm::Row<Real> MeasureRow(const NormRows& rows, const T* x, const T* out_grad) {
  const auto* scale = static_cast<const Real*>(rows.scale);
  const auto sum = [&](norm::Frame<Real> frame) {
    norm::Sums<double> total{};
    for (int64_t begin = 0; begin < rows.width; begin += kPiece) {
      const int64_t size = rows.width - begin < kPiece ? rows.width - begin : kPiece;
      const auto piece = SumPiece<kCentred, kWithGradient>(x, out_grad, scale, begin, size, frame);
      if (size == rows.width) return piece;
      total = {total.d + piece.d, total.dd + piece.dd, total.g + piece.g, total.gd + piece.gd};
    }
    return norm::Sums<Real>{static_cast<Real>(total.d), static_cast<Real>(total.dd),
                            static_cast<Real>(total.g), static_cast<Real>(total.gd)};
  };
  return norm::Measure(kCentred, static_cast<Real>(rows.width), static_cast<Real>(rows.epsilon),
                       sum);
}

// While a row is written, what will be summed next is fetched, so that the memory never idles.
template <typename T>
int64_t BytesAhead(int64_t width) {
  constexpr int64_t kLeast = 2048;
  const int64_t row = width * int64_t{sizeof(T)};
  return row < kLeast ? kLeast : row;
}

template <bool kCentred, typename T, typename Real = RealOf<T>>
[[gnu::flatten, gnu::noinline]] void ForwardRows(NormRows rows, const Real* bias, T* out) {
  const auto* scale = static_cast<const Real*>(rows.scale);
  const auto* x = static_cast<const T*>(rows.x.data);
  const int64_t ahead = BytesAhead<T>(rows.width);
  for (const T* end = x + rows.x.size; x < end; x += rows.width, out += rows.width) {
    const norm::Row<Real> row = MeasureRow<kCentred, false, T>(rows, x, nullptr);
    ForEachVec<Real>(rows.width, [&](Cursor c) {
      c.PrefetchBy(ahead, x);
      c.Prefetch(out);
      const auto scaled = row.Normalized(c.Load(x)) * c.Load(scale);
      c.Store(out, kCentred ? scaled + c.Load(bias) : scaled);
    });
  }
}

template <bool kCentred, typename T, typename Real = RealOf<T>>
[[gnu::flatten, gnu::noinline]] void BackwardRows(NormRows rows, const T* out_grad, T* x_grad,
                                                  Real* column_sums) {
  const auto* scale = static_cast<const Real*>(rows.scale);
  const int64_t ahead = BytesAhead<T>(rows.width);
  for (int64_t begin = 0; begin < rows.x.size; begin += rows.width) {
    const T* x = static_cast<const T*>(rows.x.data) + begin;
    const norm::Row<Real> row = MeasureRow<kCentred, true>(rows, x, out_grad + begin);
    ForEachVec<Real>(rows.width, [&](Cursor c) {
      c.PrefetchBy(ahead, x, out_grad + begin);
      const auto normalized = row.Normalized(c.Load(x));
      const auto incoming = c.Load(out_grad + begin);
      if (x_grad != nullptr) {
        c.Prefetch(x_grad + begin);
        c.Store(x_grad + begin, row.Gradient(normalized, incoming * c.Load(scale)));
      }
      if (column_sums == nullptr) return;
      c.Store(column_sums, c.Load(column_sums) + incoming * normalized);
      if constexpr (kCentred) {
        Real* bias_sums = column_sums + rows.width;
        c.Store(bias_sums, c.Load(bias_sums) + incoming);
      }
    });
  }
}

// Calls visit(centred, x), with the first as a constant and the second in its type.
template <typename Visitor>
void VisitRows(const NormRows& rows, const Visitor& visit) {
  const auto with_type = [&](auto* x) {
    rows.centred ? visit(std::true_type{}, x) : visit(std::false_type{}, x);
  };
  rows.x.element == Element::kFloat64 ? with_type(static_cast<double*>(rows.x.data))
                                      : VisitFloats(rows.x, with_type);
}

void Forward(NormRows rows, const void* bias, void* out) {
  VisitRows(rows, [&](auto centred, auto* x) {
    using T = std::remove_pointer_t<decltype(x)>;
    ForwardRows<centred>(rows, static_cast<const RealOf<T>*>(bias), static_cast<T*>(out));
  });
}

void Backward(NormRows rows, const void* out_grad, void* x_grad, void* column_sums) {
  VisitRows(rows, [&](auto centred, auto* x) {
    using T = std::remove_pointer_t<decltype(x)>;
    BackwardRows<centred>(rows, static_cast<const T*>(out_grad), static_cast<T*>(x_grad),
                          static_cast<RealOf<T>*>(column_sums));
  });
}

}  // namespace

const NormLoops kNormLoops{Forward, Backward};

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL
