#pragma once

#include "paddle/phi/core/enforce.h"
#include "runtime/op/op_def.h"

namespace paddle_ext {

#ifdef PADDLE_EXT_PADDLE2
using PaddleError = phi::enforce::EnforceNotMet;
#else
using PaddleError = common::enforce::EnforceNotMet;
#endif

// Rethrows the current exception as Paddle's own kind, with the op's name in front. Any other kind
// loses its message in the executors, and aborts the process under to_static.
[[noreturn]] void RethrowForPaddle(const OpDef& op);

template <typename Body>
auto Guarded(const OpDef& op, const Body& body) {
  try {
    return body();
  } catch (...) {
    RethrowForPaddle(op);
  }
}

}  // namespace paddle_ext
