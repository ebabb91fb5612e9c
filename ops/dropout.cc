#include <algorithm>

#include "generated/ops.h"
#include "kernels/cpu/mask/draw.h"
#include "kernels/cpu/mask/mask.h"
#include "runtime/device/tensors.h"

namespace ext_ops {

namespace cpu = paddle_ext::cpu;
using paddle_ext::SpanOf;
using phi::DenseTensor;

template <typename T, typename Context>
void DrawDropoutKernel(const Context& dev_ctx, const DenseTensor& x, float rate,
                       DenseTensor* bits) {
  auto* to = dev_ctx.template Alloc<uint8_t>(bits);
  if (x.numel() == 0) return;
  cpu::DrawMask(to, 1, x.numel(), rate, *dev_ctx.GetGenerator()->GetCPUEngine());
}

template <typename T, typename Context>
void DropoutAddKernel(const Context& dev_ctx, const DenseTensor& x, const DenseTensor& bits,
                      const paddle::optional<DenseTensor>& residual, float keep, DenseTensor* out) {
  dev_ctx.template Alloc<T>(out);
  if (x.numel() == 0) return;
  if (residual) {
    cpu::AddDropout(SpanOf(out), SpanOf(&x), bits.data<uint8_t>(), SpanOf(&*residual), keep);
  } else {
    cpu::ReplayDropout(SpanOf(out), SpanOf(&x), bits.data<uint8_t>(), keep);
  }
}

template <typename T, typename Context>
void DropoutAddGradKernel(const Context& dev_ctx, const DenseTensor& bits,
                          const DenseTensor& out_grad, float keep, DenseTensor* x_grad,
                          DenseTensor* residual_grad) {
  if (x_grad != nullptr) DropoutAddKernel<T>(dev_ctx, out_grad, bits, paddle::none, keep, x_grad);
  if (residual_grad == nullptr) return;
  T* to = dev_ctx.template Alloc<T>(residual_grad);
  if (out_grad.numel() > 0) std::copy_n(out_grad.data<T>(), out_grad.numel(), to);
}

PADDLE_EXT_INSTANTIATE(DrawDropoutKernel);
PADDLE_EXT_INSTANTIATE(DropoutAddKernel);
PADDLE_EXT_INSTANTIATE(DropoutAddGradKernel);

}  // namespace ext_ops
