// The arithmetic of one row, for the CPU and the GPU. A `Value` is a `Real` or a vector of them.
#pragma once

#include <cmath>
#include <limits>

#include "kernels/base/inline.h"

namespace paddle_ext::norm {

// Sums are taken over d = x * unit - shift. A shift near the mean keeps the variance from
// cancelling, and a small unit keeps the squares from overflowing.
template <typename Real>
struct Frame {
  Real unit = 1;
  Real shift = 0;

  constexpr bool changes_nothing() const { return unit == 1 && shift == 0; }

  template <typename Value>
  PADDLE_EXT_INLINE Value Offset(Value x) const {
    return x * unit - shift;
  }
};

// Over a row, where g = out_grad * scale.
template <typename Real>
struct Sums {
  Real d, dd, g, gd;
};

template <typename Real>
struct alignas(16) Normalizer {
  Frame<Real> frame;
  Real mean;  // of d
  Real inverse_spread;

  template <typename Value>
  PADDLE_EXT_INLINE Value OfOffset(Value d) const {
    return (d - mean) * inverse_spread;
  }

  template <typename Value>
  PADDLE_EXT_INLINE Value operator()(Value x) const {
    return OfOffset(frame.Offset(x));
  }
};

template <typename Real>
struct Row {
  Normalizer<Real> normalize;
  Real g_mean;
  Real g_slope;  // the mean of g * normalized
  Real gain;     // the inverse spread of x

  template <typename Value>
  PADDLE_EXT_INLINE Value Gradient(Value normalized, Value g) const {
    return (g - g_mean - normalized * g_slope) * gain;
  }
};

template <typename Real>
struct Settings {
  bool centred;
  Real inverse_width;
  Real epsilon;
};

// sum(frame) gives the row's Sums. A row whose mean is well within its spread takes one call, and
// any other is summed again about the mean that was found. Rows that must be summed in step repeat
// together: any(again) tells whether one of them has to.
template <typename Real, typename Summer, typename Vote>
PADDLE_EXT_INLINE Row<Real> Measure(Settings<Real> settings, const Summer& sum, const Vote& any) {
  const auto [centred, inverse_width, epsilon] = settings;
  constexpr bool kIsFloat = sizeof(Real) == sizeof(float);
  constexpr Real kLargest = std::numeric_limits<Real>::max();
  constexpr auto kSmallUnit = static_cast<Real>(kIsFloat ? 0x1p-84 : 0x1p-560);
  constexpr int kMostPasses = 4;  // one finds the unit, and two the mean of a constant row

  Frame<Real> frame;
  Sums<Real> sums;
  Real mean = 0;
  Real square = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int pass = 1;; ++pass) {
    sums = sum(frame);
    mean = centred ? sums.d * inverse_width : 0;
    square = sums.dd * inverse_width;
    const bool overflowed = square > kLargest && pass == 1;
    const bool again = overflowed || 4 * mean * mean > square;
    if (__builtin_expect(!any(again), 1) || pass == kMostPasses) break;
    if (!again) continue;
    frame = overflowed ? Frame<Real>{kSmallUnit, 0} : Frame<Real>{frame.unit, frame.shift + mean};
  }

  const Real variance = square < mean * mean ? 0 : square - mean * mean;
  const Real unit = variance == 0 ? 1 : frame.unit;  // or epsilon, all there is, would vanish
  Real spread = variance + epsilon * unit * unit;
  if constexpr (kIsFloat) {
    spread = sqrtf(spread);
  } else {
    spread = sqrt(spread);
  }
  const Real inverse = 1 / spread;
  return {{frame, mean, inverse},
          centred ? sums.g * inverse_width : 0,
          (sums.gd - mean * sums.g) * inverse_width * inverse,
          inverse * unit};
}

}  // namespace paddle_ext::norm
