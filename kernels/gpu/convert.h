// What filling the flat buffers takes. Spans are in device memory, and hold float32, float16
// or bfloat16. Each call is one launch on `stream`, and neither allocates nor waits.
#pragma once

#include <vector>

#include "kernels/base/span.h"
#include "kernels/gpu/workspace.h"

namespace paddle_ext::gpu {

// Of any element type.
void Zero(Span to, Stream stream);

void Fill(Span to, float value, Stream stream);

// to = from, in the element type of `to`.
void Convert(Span to, Span from, Stream stream);

// to += from
void Add(Span to, Span from, Stream stream);

struct Conversion {
  Span to;
  Span from;
};

// All the conversions at once, so no `to` may overlap another span.
void Pack(const std::vector<Conversion>& conversions, const Scratch& scratch, Stream stream);

}  // namespace paddle_ext::gpu
