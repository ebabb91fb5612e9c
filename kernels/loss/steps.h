// The steps of a linear layer's cross-entropy that are no matrix product, for both devices.
//
// A Span holds floats of any width. "Real" numbers are double beside double, and otherwise float.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/base/errors.h"
#include "kernels/base/inline.h"
#include "kernels/base/operands.h"

namespace paddle_ext::loss {

// A logit that is further below the largest may count as this far, in the probabilities. That is
// below every rounding error, and keeps denormal numbers, which slow a CPU, out of the products.
constexpr float kLeastExponent = -64;

// Turns rows of logits into the gradients of their losses, in place.
struct Softmax {
  Span logits;
  int64_t classes;
  const void* bias;  // or null
  const int64_t* labels;
  void* losses;  // real, or null. Row i's goes to `places[i]`
  const int64_t* places;
  double smoothing;
  double floor;  // the least that the label's logit counts as, after the largest is subtracted
};

// What a row's sums give. Logits are relative to the largest.
template <typename Real>
struct RowResult {
  Real spread;  // the share of the target that each class has
  Real peak;    // what the label has besides
  Real loss;

  PADDLE_EXT_INLINE RowResult(const Softmax& softmax, Real log_total, Real at_label, Real sum)
      : spread(static_cast<Real>(softmax.smoothing) / static_cast<Real>(softmax.classes)),
        peak(1 - static_cast<Real>(softmax.smoothing)),
        loss(log_total) {
    const auto floor = static_cast<Real>(softmax.floor);
    // A class that a bias of -inf rules out must not count where its share is 0.
    if (peak > 0) loss -= peak * (at_label < floor ? floor : at_label);
    if (spread > 0) loss -= spread * sum;
  }
};

// to[to_rows[i]] = from[from_rows[i]] * scales[i], for `count` rows. A null list has i, or 1.
struct RowMove {
  Span to;
  const void* from;
  int64_t count;
  int64_t width;
  const int64_t* to_rows;
  const int64_t* from_rows;
  const void* scales;  // real
};

template <typename T>
struct MoveRow {
  RowMove move;

  template <typename Row>
  PADDLE_EXT_INLINE void operator()(const Row& row) const {
    using Real = RealOf<T>;
    const int64_t to = move.to_rows != nullptr ? move.to_rows[row.index] : row.index;
    const int64_t from = move.from_rows != nullptr ? move.from_rows[row.index] : row.index;
    const Real scale =
        move.scales != nullptr ? static_cast<const Real*>(move.scales)[row.index] : 1;
    row.Map([=](Real& out, Real x) { out = x * scale; },
            static_cast<T*>(move.to.data) + to * move.width,
            static_cast<const T*>(move.from) + from * move.width);
  }
};

// to = from * factor, or to += that. The two are of one type, or float and a half type.
struct Scaling {
  Span to;
  Span from;
  double factor;
  bool adds;
};

template <typename Real>
struct Scaled {
  Real factor;

  PADDLE_EXT_INLINE void operator()(Real& out, Real x) const { out = x * factor; }
  PADDLE_EXT_INLINE void operator()(Real& out, Real x, Real old) const { out = old + x * factor; }
};

// Calls loop(function, operands...), which is a device's ForEachElement.
template <typename Loop>
void RunScaling(const Scaling& scaling, const Loop& loop) {
  VisitReals(scaling.to, [&](auto* to) {
    VisitReals(scaling.from, [&](const auto* from) {
      using To = std::decay_t<decltype(*to)>;
      using From = std::decay_t<decltype(*from)>;
      if constexpr (std::is_same_v<To, From> || std::is_same_v<To, RealOf<From>> ||
                    std::is_same_v<RealOf<To>, From>) {
        const Scaled<RealOf<To>> function{static_cast<RealOf<To>>(scaling.factor)};
        scaling.adds ? loop(function, to, from, static_cast<const To*>(to))
                     : loop(function, to, from);
      } else {
        Fail<TypeError>("these two types of float cannot be combined");
      }
    });
  });
}

}  // namespace paddle_ext::loss
