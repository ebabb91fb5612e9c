// Paddle's matmul and its gradients: products of stacks of matrices, whose leading axes broadcast.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cpu/machine.h"

namespace paddle_ext::cpu {

// Contiguous matrices. `shape` is as they are stored, and has at least two axes.
template <typename T>
struct Stack {
  T* data;
  std::vector<int64_t> shape;
  bool transposed = false;

  Stack Transposed() const { return {data, shape, !transposed}; }
};

// out = left * right, summed over the leading axes that `out` lacks or has as 1. The shapes must
// fit.
template <typename T>
void MultiplyStacks(Machine machine, const Stack<const T>& left, const Stack<const T>& right,
                    const Stack<T>& out);

// Adds `row` to each row of `matrix`.
template <typename T>
void AddToRows(Machine machine, T* matrix, int64_t rows, int64_t width, const T* row);

// The sum of the rows of `matrix`, whose bits do not depend on the threads.
template <typename T>
void SumRows(Machine machine, const T* matrix, int64_t rows, int64_t width, T* sum);

}  // namespace paddle_ext::cpu
