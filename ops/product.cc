#include "generated/ops.h"
#include "kernels/cpu/product/batched.h"

namespace ext_ops {

namespace cpu = paddle_ext::cpu;
using phi::DenseTensor;

namespace {

template <typename T>
cpu::Stack<const T> ReadStack(const DenseTensor& tensor, bool transposed = false) {
  return {tensor.numel() > 0 ? tensor.data<T>() : nullptr, common::vectorize(tensor.dims()),
          transposed};
}

template <typename T, typename Context>
cpu::Stack<T> NewStack(const Context& dev_ctx, DenseTensor* tensor, bool transposed = false) {
  T* data = dev_ctx.template Alloc<T>(tensor);
  cpu::PreferHugePages(data, tensor->numel() * static_cast<int64_t>(sizeof(T)));
  return {data, common::vectorize(tensor->dims()), transposed};
}

}  // namespace

template <typename T, typename Context>
void ProductKernel(const Context& dev_ctx, const DenseTensor& x, const DenseTensor& y,
                   const paddle::optional<DenseTensor>& bias, bool transpose_x, bool transpose_y,
                   DenseTensor* out) {
  const cpu::Machine machine;
  const cpu::Stack<T> result = NewStack<T>(dev_ctx, out);
  cpu::MultiplyStacks(machine, ReadStack<T>(x, transpose_x), ReadStack<T>(y, transpose_y), result);
  if (bias && out->numel() > 0) {
    const int64_t width = bias->numel();
    cpu::AddToRows(machine, result.data, out->numel() / width, width, bias->data<T>());
  }
}

template <typename T, typename Context>
void ProductGradKernel(const Context& dev_ctx, const DenseTensor& x, const DenseTensor& y,
                       const paddle::optional<DenseTensor>& bias, const DenseTensor& out_grad,
                       bool transpose_x, bool transpose_y, DenseTensor* x_grad, DenseTensor* y_grad,
                       DenseTensor* bias_grad) {
  const cpu::Machine machine;
  const cpu::Stack<const T> gradient = ReadStack<T>(out_grad);
  if (bias && bias_grad != nullptr) {
    T* sum = dev_ctx.template Alloc<T>(bias_grad);
    const int64_t width = bias_grad->numel();
    if (width > 0) cpu::SumRows(machine, gradient.data, out_grad.numel() / width, width, sum);
  }
  if (x_grad != nullptr) {
    cpu::MultiplyStacks(machine, gradient, ReadStack<T>(y, !transpose_y),
                        NewStack<T>(dev_ctx, x_grad, transpose_x));
  }
  if (y_grad != nullptr) {
    cpu::MultiplyStacks(machine, ReadStack<T>(x, !transpose_x), gradient,
                        NewStack<T>(dev_ctx, y_grad, transpose_y));
  }
}

PADDLE_EXT_INSTANTIATE(ProductKernel);
PADDLE_EXT_INSTANTIATE(ProductGradKernel);

}  // namespace ext_ops
