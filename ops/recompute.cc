#include "generated/ops.h"
#include "kernels/cpu/mask/mask.h"
#include "kernels/gpu/mask/mask.h"
#include "runtime/abi/paddle_symbols.h"
#include "runtime/device/device.h"
#include "runtime/device/tensors.h"

namespace ext_ops {

namespace cpu = paddle_ext::cpu;
namespace gpu = paddle_ext::gpu;
using paddle_ext::DeviceOf;
using paddle_ext::kIsGpu;
using paddle_ext::SpanOf;
using phi::DenseTensor;

template <typename T, typename Context>
void PackMaskKernel(const Context& dev_ctx, const DenseTensor& mask, DenseTensor* bits) {
  T* to = dev_ctx.template Alloc<T>(bits);
  if (mask.numel() == 0) return;
  if constexpr (kIsGpu<Context>) {
    gpu::PackMask(to, mask.data<T>(), mask.numel(), DeviceOf(dev_ctx)->stream());
  } else {
    cpu::PackMask(to, mask.data<T>(), mask.numel());
  }
}

template <typename T, typename Context>
void UnpackMaskKernel(const Context& dev_ctx, const DenseTensor& bits, const DenseTensor& /*x*/,
                      DenseTensor* mask) {
  T* to = dev_ctx.template Alloc<T>(mask);
  if (mask->numel() == 0) return;
  if constexpr (kIsGpu<Context>) {
    gpu::UnpackMask(to, bits.data<T>(), mask->numel(), DeviceOf(dev_ctx)->stream());
  } else {
    cpu::UnpackMask(to, bits.data<T>(), mask->numel());
  }
}

template <typename T, typename Context>
void ReplayDropoutKernel(const Context& dev_ctx, const DenseTensor& x, const DenseTensor& bits,
                         float keep, DenseTensor* out) {
  dev_ctx.template Alloc<T>(out);
  if (x.numel() == 0) return;
  if constexpr (kIsGpu<Context>) {
    gpu::ReplayDropout(SpanOf(out), SpanOf(&x), bits.data<uint8_t>(), keep,
                       DeviceOf(dev_ctx)->stream());
  } else {
    cpu::ReplayDropout(SpanOf(out), SpanOf(&x), bits.data<uint8_t>(), keep);
  }
}

template <typename T, typename Context>
void ReleaseKernel(const Context& dev_ctx, const DenseTensor& x, DenseTensor* out) {
  // This check reads `x` and `out` after the kernel, and raises if one has no memory.
  if (paddle_flags::FLAGS_check_nan_inf) {
    out->ShareDataWith(x);
    return;
  }
  out->Resize({0});  // only an empty output may stay without memory
  // A GPU's executor frees promptly, and knows which streams must finish first.
  if (dev_ctx.GetPlace() != phi::CPUPlace() || out->Holder() != x.Holder()) return;
  paddle_ext::Mutable(&x)->clear();
  out->clear();
}

PADDLE_EXT_INSTANTIATE_BOTH(PackMaskKernel);
PADDLE_EXT_INSTANTIATE_BOTH(UnpackMaskKernel);
PADDLE_EXT_INSTANTIATE_BOTH(ReplayDropoutKernel);
PADDLE_EXT_INSTANTIATE_BOTH(ReleaseKernel);

}  // namespace ext_ops
