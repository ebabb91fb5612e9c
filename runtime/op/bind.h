// Adapts generated kernels and InferMeta functions to phi's calling convention.
#pragma once

#include <utility>

#include "paddle/phi/core/infermeta_utils.h"
#include "paddle/phi/core/kernel_registry.h"
#include "runtime/gpu/paddle_gpu.h"
#include "runtime/op/op_def.h"
#include "runtime/op/rules.h"
#include "runtime/op/sizes.h"

namespace paddle_ext {

template <auto kKernel>
KernelDef BindKernel(phi::DataType dtype) {
  using Function = decltype(kKernel);
  return {dtype, phi::KernelImpl<Function, kKernel>::Compute,
          phi::KernelArgsParseFunctor<Function>::Parse};
}

// Without CUDA's headers phi's adapter knows no GPU context. It only passes the reference on, so
// this shows it a function that claims to take a CPU's.
template <auto kKernel>
struct GpuKernel;

template <typename... Arguments, void (*kKernel)(const phi::GPUContext&, Arguments...)>
struct GpuKernel<kKernel> {
  static void Run(const phi::CPUContext& claimed, Arguments... arguments) {
    const phi::DeviceContext& context = claimed;
    kKernel(static_cast<const phi::GPUContext&>(context), std::forward<Arguments>(arguments)...);
  }
};

template <auto kKernel>
KernelDef BindGpuKernel(phi::DataType dtype) {
  return BindKernel<GpuKernel<kKernel>::Run>(dtype);
}

}  // namespace paddle_ext
