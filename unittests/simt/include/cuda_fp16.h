#pragma once

#include <cuda_runtime.h>

struct __half {
  uint16_t bits;
};

inline float __half2float(__half value) {
  const unsigned magnitude = value.bits & 0x7FFFU;
  // Scaling moves the exponent from float16's bias to float32's, denormals included.
  const float result = magnitude < 0x7C00 ? __uint_as_float(magnitude << 13) * 0x1p112F
                                          : __uint_as_float(0x7F800000U | magnitude << 13);
  return value.bits == magnitude ? result : -result;
}

inline __half __float2half_rn(float value) {
  if (std::isnan(value)) return {0x7FFF};
  const unsigned sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  if (magnitude >= 65520) return {static_cast<uint16_t>(sign | 0x7C00)};
  // Adding a number whose last place is the float16's makes the CPU round to nearest even.
  const float exponent = __uint_as_float(__float_as_uint(magnitude) & 0x7F800000U);
  const float rounder = (exponent > 0x1p-14F ? exponent : 0x1p-14F) * 0x1p13F;
  const float rounded = magnitude + rounder - rounder;
  return {static_cast<uint16_t>(sign | __float_as_uint(rounded * 0x1p-112F) >> 13)};
}
