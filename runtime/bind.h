// Adapts generated kernels and InferMeta functions to phi's calling convention.
#pragma once

#include "paddle/phi/core/infermeta_utils.h"
#include "paddle/phi/core/kernel_registry.h"
#include "runtime/op_def.h"

namespace paddle_ext {

template <auto kKernel>
KernelDef BindKernel(phi::DataType dtype) {
  using Function = decltype(kKernel);
  return {dtype, phi::KernelImpl<Function, kKernel>::Compute,
          phi::KernelArgsParseFunctor<Function>::Parse};
}

}  // namespace paddle_ext
