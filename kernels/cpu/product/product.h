// Matrix products in float and double, by the fastest library that Paddle's wheel ships.
#pragma once

#include <cstdint>

namespace paddle_ext::cpu {

// An operand in row-major memory, whose stored rows are `stride` elements apart.
template <typename T>
struct Matrix {
  const T* data;
  int64_t stride;
  bool transposed = false;

  Matrix Transposed() const { return {data, stride, !transposed}; }
};

// [rows, depth] times [depth, columns], after any transposing.
struct ProductSizes {
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

// Loads the library, or throws if there is none. Call it before multiplying inside ParallelFor.
void RequireProducts();

// out = alpha * a * b + beta * out. With a beta of 0, `out` is not read. Any size may be 0.
//
// Inside ParallelFor, pass 1 for `threads`. The last bits depend on the CPU and on `threads`.
template <typename T>
void Multiply(int threads, ProductSizes sizes, Matrix<T> a, Matrix<T> b, T* out, int64_t out_stride,
              T alpha = 1, T beta = 0);

}  // namespace paddle_ext::cpu
