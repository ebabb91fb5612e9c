// The tuned loops that all families share, each over one block. Spans hold float32, float16 or
// bfloat16, and arithmetic is in float32.
#pragma once

#include "kernels/base/span.h"
#include "kernels/cpu/levels.h"

namespace paddle_ext::cpu {

// Combines arrays of any element type but bytes, in order. The output may be one of them.
struct Combination {
  const void* const* sources;
  int count;
  Span output;
  void* copy;  // a second output, or null
  Reduction reduction;
  int ranks;  // what a mean divides by
};

struct Loops {
  void (*scale)(Span to, Span from, float factor);
  void (*add)(Span to, Span from);
  void (*combine)(Combination job);
  // Like memcpy, but past the caches.
  void (*stream)(void* to, const void* from, int64_t bytes);
};

PADDLE_EXT_TABLE_FOR_EACH_LEVEL(Loops)

}  // namespace paddle_ext::cpu
