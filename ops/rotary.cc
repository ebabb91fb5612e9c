#include "generated/ops.h"
#include "kernels/cpu/rotary/interleaved.h"

namespace ext_ops {

using phi::DenseTensor;

template <typename T, typename Context>
void RotaryInterleavedKernel(const Context& dev_ctx, const DenseTensor& x,
                             const DenseTensor& cosine, const DenseTensor& sine, bool transposed,
                             DenseTensor* out) {
  T* to = dev_ctx.template Alloc<T>(out);
  if (x.numel() == 0) return;
  paddle_ext::cpu::RotatePairs<T>({common::vectorize(x.dims()), common::vectorize(cosine.dims()),
                                   x.data<T>(), cosine.data<T>(), sine.data<T>(), to, transposed});
}

template <typename T, typename Context>
void RotaryInterleavedGradKernel(const Context& dev_ctx, const DenseTensor& cosine,
                                 const DenseTensor& sine, const DenseTensor& out_grad,
                                 bool transposed, DenseTensor* x_grad) {
  RotaryInterleavedKernel<T>(dev_ctx, out_grad, cosine, sine, !transposed, x_grad);
}

PADDLE_EXT_INSTANTIATE(RotaryInterleavedKernel);
PADDLE_EXT_INSTANTIATE(RotaryInterleavedGradKernel);

}  // namespace ext_ops
