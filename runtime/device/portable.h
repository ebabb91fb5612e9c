// For a kernel that is one source for both devices: loops, threads and random numbers that take the
// kernel's dev_ctx. docs/guides/writing-a-kernel.md shows how to use them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <type_traits>

#include "kernels/base/operands.h"
#include "kernels/base/random.h"
#include "runtime/op/kernel.h"

// In a build with GPU kernels, CMake compiles a .cc file that has this macro a second time, as CUDA
// and with PADDLE_EXT_GPU_PASS defined.
#ifdef PADDLE_EXT_GPU_PASS
#define PADDLE_EXT_INSTANTIATE_PORTABLE(kernel) PADDLE_EXT_INSTANTIATE_GPU(kernel)
#else
#define PADDLE_EXT_INSTANTIATE_PORTABLE(kernel) PADDLE_EXT_INSTANTIATE(kernel)
#endif

#if defined(PADDLE_EXT_GPU_PASS) || defined(__CUDACC__)
#include "kernels/base/loops.cuh"
#include "kernels/gpu/random_operand.cuh"
#include "runtime/gpu/launch.cuh"
#else
#include "kernels/base/loops.h"
#include "kernels/cpu/random_operand.h"
#endif

namespace paddle_ext {

// The loops' name for an element type of Paddle's.
template <typename T>
using StoredAs =
    std::conditional_t<std::is_same_v<T, phi::dtype::float16>, Float16,
                       std::conditional_t<std::is_same_v<T, phi::dtype::bfloat16>, BFloat16, T>>;

// An input's elements, for ForEachElement and ForEachRow.
template <typename T>
const StoredAs<T>* Input(const phi::DenseTensor& tensor) {
  return reinterpret_cast<const StoredAs<T>*>(tensor.data<T>());
}

// Likewise an output's, which this allocates.
template <typename T>
StoredAs<T>* Output(const phi::DeviceContext& context, phi::DenseTensor* tensor) {
  return reinterpret_cast<StoredAs<T>*>(context.Alloc<T>(tensor));
}

// Takes a key from Paddle's generator for the device, unless `seed` is not 0. It throws unless the
// op is tagged random, since a graph would then merge, repeat or reorder its calls.
Random NewRandom(const phi::CPUContext& context, int64_t seed = 0);
Random NewRandom(const phi::GPUContext& context, int64_t seed = 0);

// Calls body(i) for each i in [0, count), on OMP_NUM_THREADS threads. If calls throw, this throws
// the exception of the lowest i.
void ParallelFor(const phi::CPUContext& context, int64_t count,
                 const std::function<void(int64_t)>& body);

#if defined(PADDLE_EXT_GPU_PASS) || defined(__CUDACC__)

inline gpu::Stream LoopsOn(const phi::GPUContext& context) { return gpu::StreamOf(context); }

template <typename Function>
__global__ void IndicesKernel(int64_t size, Function function) {
  for (int64_t i = gpu::GridIndex(); i < size; i += gpu::GridSize()) function(i);
}

template <typename Function>
void ForEachIndex(const phi::GPUContext& context, int64_t size, Function function) {
  gpu::LaunchOver(context, IndicesKernel<Function>, size, function);
}

#else

inline cpu::Machine LoopsOn(const phi::CPUContext& /*context*/) { return {}; }

// Calls function(i) for each i in [0, size), in any order. It must not throw.
template <typename Function>
void ForEachIndex(const phi::CPUContext& context, int64_t size, Function function) {
  constexpr int64_t kRun = 4096;
  ParallelFor(context, (size + kRun - 1) / kRun, [&](int64_t run) {
    const int64_t end = std::min((run + 1) * kRun, size);
    for (int64_t i = run * kRun; i < end; ++i) function(i);
  });
}

#endif

template <typename Context>
using IfContext = std::enable_if_t<std::is_base_of_v<phi::DeviceContext, Context>>;

// kernels/base/loops.h describes these two.
template <typename Context, typename Function, typename... Operands>
IfContext<Context> ForEachElement(const Context& context, int64_t size, Function function,
                                  Operands... operands) {
  ForEachElement(LoopsOn(context), size, function, operands...);
}

template <typename Context, typename Function>
IfContext<Context> ForEachRow(const Context& context, int64_t rows, int64_t width,
                              Function function) {
  ForEachRow(LoopsOn(context), rows, width, function);
}

}  // namespace paddle_ext
