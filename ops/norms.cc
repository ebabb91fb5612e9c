#include "generated/ops.h"
#include "infermeta/axis.h"
#include "runtime/device/device.h"
#include "runtime/device/tensors.h"

namespace ext_ops {
namespace {

namespace norm = paddle_ext::norm;
using paddle_ext::Device;
using paddle_ext::Span;
using phi::DenseTensor;
using OptionalTensor = paddle::optional<DenseTensor>;

// Paddle leaves an empty tensor without memory.
Span Input(const DenseTensor* tensor) {
  return tensor != nullptr && tensor->numel() > 0 ? paddle_ext::SpanOf(tensor) : Span{};
}

// Empty for an output that nobody wants.
Span Output(Device* device, DenseTensor* tensor) {
  if (tensor == nullptr) return {};
  device->context().Alloc(tensor, tensor->dtype());
  return Input(tensor);
}

norm::Problem Describe(const DenseTensor& x, const OptionalTensor& scale, double epsilon,
                       int begin_norm_axis, bool centred) {
  const int axis = ResolveAxis("begin_norm_axis", begin_norm_axis, x.dims());
  const int64_t width = common::product(common::slice_ddim(x.dims(), axis, x.dims().size()));
  return {Input(&x), width, Input(scale.get_ptr()), epsilon, centred};
}

void Forward(Device* device, const norm::Problem& problem, const DenseTensor* bias,
             DenseTensor* out) {
  device->Normalize(norm::Forward{problem, Input(bias), Output(device, out).data});
}

void Backward(Device* device, const norm::Problem& problem, const DenseTensor& out_grad,
              DenseTensor* x_grad, DenseTensor* scale_grad, DenseTensor* bias_grad) {
  const norm::Backward backward{problem, Input(&out_grad).data, Output(device, x_grad).data,
                                Output(device, scale_grad), Output(device, bias_grad)};
  if (problem.x.size > 0) {
    device->Normalize(backward);
  } else {
    device->Zero(backward.scale_grad);
    device->Zero(backward.bias_grad);
  }
}

}  // namespace

template <typename T, typename Context>
void LayerNormKernel(const Context& dev_ctx, const DenseTensor& x, const OptionalTensor& scale,
                     const OptionalTensor& bias, double epsilon, int begin_norm_axis,
                     DenseTensor* out) {
  Forward(paddle_ext::DeviceOf(dev_ctx).get(),
          Describe(x, scale, epsilon, begin_norm_axis, /*centred=*/true), bias.get_ptr(), out);
}

template <typename T, typename Context>
void LayerNormGradKernel(const Context& dev_ctx, const DenseTensor& x, const OptionalTensor& scale,
                         const OptionalTensor& bias, const DenseTensor& out_grad, double epsilon,
                         int begin_norm_axis, DenseTensor* x_grad, DenseTensor* scale_grad,
                         DenseTensor* bias_grad) {
  Backward(paddle_ext::DeviceOf(dev_ctx).get(),
           Describe(x, scale, epsilon, begin_norm_axis, /*centred=*/true), out_grad, x_grad,
           scale ? scale_grad : nullptr, bias ? bias_grad : nullptr);
}

template <typename T, typename Context>
void RmsNormKernel(const Context& dev_ctx, const DenseTensor& x, const OptionalTensor& scale,
                   double epsilon, int begin_norm_axis, DenseTensor* out) {
  Forward(paddle_ext::DeviceOf(dev_ctx).get(),
          Describe(x, scale, epsilon, begin_norm_axis, /*centred=*/false), nullptr, out);
}

template <typename T, typename Context>
void RmsNormGradKernel(const Context& dev_ctx, const DenseTensor& x, const OptionalTensor& scale,
                       const DenseTensor& out_grad, double epsilon, int begin_norm_axis,
                       DenseTensor* x_grad, DenseTensor* scale_grad) {
  Backward(paddle_ext::DeviceOf(dev_ctx).get(),
           Describe(x, scale, epsilon, begin_norm_axis, /*centred=*/false), out_grad, x_grad,
           scale ? scale_grad : nullptr, nullptr);
}

PADDLE_EXT_INSTANTIATE_BOTH(LayerNormKernel);
PADDLE_EXT_INSTANTIATE_BOTH(LayerNormGradKernel);
PADDLE_EXT_INSTANTIATE_BOTH(RmsNormKernel);
PADDLE_EXT_INSTANTIATE_BOTH(RmsNormGradKernel);

}  // namespace ext_ops
