#include "paddle/phi/core/kernel_factory.h"

// Paddle builds an op only for the dtypes of its kernels, and a CPU wheel has none of its GPU ops'.
// These empty ones let a test build such an op, with Paddle's own shapes and gradient.
extern "C" void DeclareGpuKernel(const char* name, bool in_bfloat16) {
  auto& kernels = phi::KernelFactory::Instance().kernels()[name];
  const auto key = [](phi::DataType dtype) {
    return phi::KernelKey(phi::Backend::GPU, phi::DataLayout::ALL_LAYOUT, dtype);
  };
  kernels[key(phi::DataType::FLOAT32)];
  kernels[key(phi::DataType::FLOAT64)];
  kernels.erase(key(phi::DataType::BFLOAT16));
  if (in_bfloat16) kernels[key(phi::DataType::BFLOAT16)];
}
