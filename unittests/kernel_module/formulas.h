// Functions for the general loops, as a user would write them. Both devices' tests run them.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "kernels/base/inline.h"
#include "kernels/base/operands.h"

// With the loops, so that a call finds those of whichever device its source includes.
namespace paddle_ext {

struct TwoOutputs {
  float shift;

  template <typename Real>
  PADDLE_EXT_INLINE void operator()(Real& product, Real& root, Real x, Real y) const {
    product = x * y + shift;
    root = x > 0 ? std::sqrt(x) : y;
  }
};

// out = (x - max(x)) * weight / total, where total = sum(x * weight + 1).
template <typename T>
struct Rows {
  using Real = RealOf<T>;

  const T* x;
  const Real* weight;
  T* out;
  T* totals;

  template <typename Row>
  PADDLE_EXT_INLINE void operator()(const Row& row) const {
    const Real total = row.Sum([](Real x, Real w) { return x * w + 1; }, x + row.begin, weight);
    const Real most = row.Reduce(
        -std::numeric_limits<Real>::infinity(), [](Real a, Real b) { return a > b ? a : b; },
        [](Real x) { return x; }, x + row.begin);
    row.Store(totals + row.index, total);
    row.Map([=](Real& out, Real x, Real w) { out = (x - most) * w / total; }, out + row.begin,
            x + row.begin, weight);
  }
};

// `y` and `weight` hold RealOf the type of the others. `where` is a Machine or a stream.
template <typename Where>
void RunElements(Where where, Span x, const void* y, void* product, void* root) {
  VisitReals(x, [&](const auto* values) {
    using T = std::decay_t<decltype(*values)>;
    ForEachElement(where, x.size, TwoOutputs{0.5F}, static_cast<T*>(product), static_cast<T*>(root),
                   values, static_cast<const RealOf<T>*>(y));
  });
}

template <typename Where>
void RunRows(Where where, Span x, const void* weight, void* out, void* totals, int64_t rows,
             int64_t width) {
  VisitReals(x, [&](const auto* values) {
    using T = std::decay_t<decltype(*values)>;
    ForEachRow(where, rows, width,
               Rows<T>{values, static_cast<const RealOf<T>*>(weight), static_cast<T*>(out),
                       static_cast<T*>(totals)});
  });
}

}  // namespace paddle_ext
