// Threaded element-wise passes over float32, float16 and bfloat16.
#pragma once

#include "kernels/base/span.h"
#include "kernels/cpu/machine.h"

namespace paddle_ext::cpu {

// to = from * factor, in the element type of `to`. They may be the same span.
void Convert(Span to, Span from, float factor = 1, Machine machine = {});

// to += from
void Add(Span to, Span from, Machine machine = {});

}  // namespace paddle_ext::cpu
