// The functions of kernels/cpu/mask/mask.h, on device memory. Each call is one launch on `stream`.
#pragma once

#include <cstdint>

#include "kernels/base/span.h"
#include "kernels/gpu/stream.h"

namespace paddle_ext::gpu {

void PackMask(uint8_t* bits, const uint8_t* mask, int64_t size, Stream stream);
void UnpackMask(uint8_t* mask, const uint8_t* bits, int64_t size, Stream stream);

// It also takes float16 and bfloat16.
void ReplayDropout(Span to, Span from, const uint8_t* bits, float keep, Stream stream);

}  // namespace paddle_ext::gpu
