// A dropout, repeated from its mask with the rounding of Paddle's kernel for the device.
#pragma once

#include "kernels/base/inline.h"

namespace paddle_ext::mask {

// Paddle's CPU kernel divides by the share that is kept, and its GPU kernel multiplies by the
// reciprocal.
template <bool kDivides>
struct Replay {
  float factor;

  explicit Replay(float keep) : factor(kDivides ? keep : 1 / keep) {}

  template <typename Real>
  PADDLE_EXT_INLINE void operator()(Real& out, Real x, bool kept) const {
    const Real scaled = kDivides ? x / factor : x * factor;
    out = kept ? scaled : 0;
  }
};

}  // namespace paddle_ext::mask
