// Dropout masks at one bit an element: element i is bit i % 8 of byte i / 8.
#pragma once

#include <cstdint>

#include "kernels/base/span.h"
#include "kernels/cpu/machine.h"

namespace paddle_ext::cpu {

// `mask` has `size` bytes, and any but 0 means kept.
void PackMask(uint8_t* bits, const uint8_t* mask, int64_t size);
void UnpackMask(uint8_t* mask, const uint8_t* bits, int64_t size);

// to = kept ? from / keep : 0, as Paddle's CPU kernel rounds it. Both are float32 or float64.
void ReplayDropout(Span to, Span from, const uint8_t* bits, float keep, Machine machine = {});

// The same, plus `residual`.
void AddDropout(Span to, Span from, const uint8_t* bits, Span residual, float keep,
                Machine machine = {});

}  // namespace paddle_ext::cpu
