// The types of the arrays that loops read and write.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/base/span.h"

namespace paddle_ext {

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Flags at one bit each: flag i is bit i % 8 of byte i / 8.
struct Bits {
  const uint8_t* bytes;
};

// What an element is computed in: half types in float, and others as they are.
template <typename T>
using RealOf = std::conditional_t<sizeof(T) == 2, float, std::remove_const_t<T>>;

// Calls `visit` with the span's data as a pointer to float, Float16 or BFloat16.
template <typename Visitor>
auto VisitFloats(Span span, const Visitor& visit) {
  if (span.element == Element::kFloat16) return visit(static_cast<Float16*>(span.data));
  if (span.element == Element::kBFloat16) return visit(static_cast<BFloat16*>(span.data));
  return visit(static_cast<float*>(span.data));
}

// The same, or as a pointer to double.
template <typename Visitor>
auto VisitReals(Span span, const Visitor& visit) {
  if (span.element == Element::kFloat64) return visit(static_cast<double*>(span.data));
  return VisitFloats(span, visit);
}

}  // namespace paddle_ext
