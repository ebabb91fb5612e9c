// The simplest functions for ForEachElement.
#pragma once

#include "kernels/base/inline.h"

namespace paddle_ext {

struct Constant {
  float value;

  PADDLE_EXT_INLINE void operator()(float& out) const { out = value; }
};

// Converts, where the arrays differ in type.
struct Identity {
  PADDLE_EXT_INLINE void operator()(float& out, float x) const { out = x; }
};

}  // namespace paddle_ext
