// The norms' kernels. Pointers without a type have that of x, or that of its arithmetic ("Real").
#pragma once

#include <cstdint>

#include "kernels/gpu/stream.h"
#include "kernels/span.h"

namespace paddle_ext::gpu {

// A scale or a bias.
struct Columns {
  const void* data = nullptr;  // null if it is absent
  bool widened = false;        // whether it holds Real
};

struct NormInput {
  Element element;
  const void* x;
  int64_t rows;
  int64_t width;
  bool packed;  // whether every row of every array is whole, aligned packs of 128 bits
  Columns scale;
  bool centred;
  double inverse_width;
  double epsilon;
};

// The gradients of the scale and the bias are summed first within slabs of rows.
struct Slabs {
  int64_t count = 0;
  int64_t rows = 0;             // in each
  void* normalizers = nullptr;  // a norm::Normalizer<Real> for each row of x
  // Matrices of Real, with a row for each slab. Null where the gradient is not wanted.
  void* scale_sums = nullptr;
  void* bias_sums = nullptr;
};

void LaunchNormForward(const NormInput& in, Columns bias, void* out, Stream stream);
// Either output may be null.
void LaunchNormBackward(const NormInput& in, const void* out_grad, void* x_grad, void* normalizers,
                        Stream stream);
// Two launches. They need the normalizers.
void LaunchColumnSums(const NormInput& in, const void* out_grad, const Slabs& slabs,
                      Span scale_grad, Span bias_grad, Stream stream);

constexpr int64_t CeilDiv(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }

}  // namespace paddle_ext::gpu
