#include "generated/ops.h"
#include "runtime/device/device.h"
#include "runtime/device/tensors.h"

namespace ext_ops {

template <typename T, typename Context>
void SnapshotKernel(const Context& dev_ctx, const phi::DenseTensor& x, phi::DenseTensor* out) {
  out->clear();  // in a loop, `updated` may have passed the last round's memory on
  T* to = dev_ctx.template Alloc<T>(out);
  if (x.numel() > 0) paddle_ext::DeviceOf(dev_ctx)->Copy(to, x.data<T>(), paddle_ext::BytesOf(x));
}

template <typename T, typename Context>
void UpdatedKernel(const Context& /*dev_ctx*/, const phi::DenseTensor& values,
                   phi::DenseTensor* out) {
  out->ShareDataWith(values);
}

template <typename T, typename Context>
void OverwriteKernel(const Context& dev_ctx, const phi::DenseTensor& x,
                     const phi::DenseTensor& values, phi::DenseTensor* out) {
  if (x.numel() == 0) return;
  paddle_ext::DeviceOf(dev_ctx)->Copy(out->data<T>(), values.data<T>(), paddle_ext::BytesOf(x));
}

PADDLE_EXT_INSTANTIATE_BOTH(SnapshotKernel);
PADDLE_EXT_INSTANTIATE_BOTH(UpdatedKernel);
PADDLE_EXT_INSTANTIATE_BOTH(OverwriteKernel);

}  // namespace ext_ops
