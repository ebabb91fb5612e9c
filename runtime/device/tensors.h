// Views and copies of dense tensors, for kernels.
#pragma once

#include <cstdint>

#include "kernels/base/span.h"
#include "paddle/phi/core/dense_tensor.h"

namespace paddle_ext {

// Makes `view` the elements of `flat` from `begin` on. It keeps its version counter.
void PointInto(const phi::DenseTensor& flat, int64_t begin, const phi::DDim& dims,
               phi::DenseTensor* view);

// `tensor` itself unless it is strided. Reading a strided tensor flat is silently wrong.
phi::DenseTensor Contiguous(const phi::DenseTensor& tensor);

inline int64_t BytesOf(const phi::DenseTensor& tensor) {
  return tensor.numel() * static_cast<int64_t>(phi::SizeOf(tensor.dtype()));
}

Element ElementOf(phi::DataType dtype);

// The elements of a contiguous tensor. Empty for null.
Span SpanOf(const phi::DenseTensor* tensor);

// Also for a tensor with no elements, which Paddle leaves without memory.
inline Span SpanOrEmpty(const phi::DenseTensor* tensor) {
  return tensor != nullptr && tensor->numel() > 0 ? SpanOf(tensor) : Span{};
}

// In PIR an in-place output is a separate tensor that shares its input's memory. A kernel that
// moves the data must therefore re-point the input too, which phi hands it as const.
inline phi::DenseTensor* Mutable(const phi::DenseTensor* input) {
  return const_cast<phi::DenseTensor*>(input);
}

}  // namespace paddle_ext
