#pragma once

#include <cstdint>

#include "kernels/base/inline.h"

namespace paddle_ext {

enum class Element : uint8_t { kByte, kFloat16, kBFloat16, kFloat32, kFloat64, kInt32, kInt64 };

enum class Reduction : uint8_t { kSum, kMean, kMax, kMin };

constexpr int64_t SizeOf(Element element) {
  switch (element) {
    case Element::kByte:
      return 1;
    case Element::kFloat16:
    case Element::kBFloat16:
      return 2;
    case Element::kFloat32:
    case Element::kInt32:
      return 4;
    case Element::kFloat64:
    case Element::kInt64:
      break;
  }
  return 8;
}

constexpr bool IsInteger(Element element) {
  return element == Element::kInt32 || element == Element::kInt64;
}

// A run of elements in memory that somebody else owns.
struct Span {
  void* data = nullptr;
  int64_t size = 0;
  Element element = Element::kByte;

  int64_t bytes() const { return size * SizeOf(element); }
  PADDLE_EXT_INLINE Span Part(int64_t begin, int64_t count) const {
    return {static_cast<char*>(data) + begin * SizeOf(element), count, element};
  }
};

}  // namespace paddle_ext
