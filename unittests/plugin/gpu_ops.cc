#include "paddle/phi/core/kernel_factory.h"

// Paddle builds an op only for the dtypes of its kernels, and a CPU wheel has none of its GPU ops'.
// These empty ones let a test build such an op, with Paddle's own shapes and gradient.
extern "C" void DeclareGpuKernel(const char* name) {
  auto& kernels = phi::KernelFactory::Instance().kernels()[name];
  using phi::DataType;
  for (const DataType dtype : {DataType::BFLOAT16, DataType::FLOAT32, DataType::FLOAT64})
    kernels[phi::KernelKey(phi::Backend::GPU, phi::DataLayout::ALL_LAYOUT, dtype)];
}
