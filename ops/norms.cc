#include "generated/ops.h"
#include "infermeta/axis.h"
#include "kernels/cpu/norm/norm.h"
#include "kernels/gpu/norm/norm.h"
#include "runtime/device/device.h"
#include "runtime/device/tensors.h"

namespace ext_ops {

namespace cpu = paddle_ext::cpu;
namespace gpu = paddle_ext::gpu;

namespace {

namespace norm = paddle_ext::norm;
using paddle_ext::DeviceOf;
using paddle_ext::Span;
using paddle_ext::SpanOrEmpty;
using phi::DenseTensor;
using OptionalTensor = paddle::optional<DenseTensor>;

// Empty for an output that nobody wants.
Span Output(const phi::DeviceContext& dev_ctx, DenseTensor* tensor) {
  if (tensor == nullptr) return {};
  dev_ctx.Alloc(tensor, tensor->dtype());
  return SpanOrEmpty(tensor);
}

norm::Problem Describe(const DenseTensor& x, const OptionalTensor& scale, double epsilon,
                       int begin_norm_axis, bool centred) {
  const int axis = ResolveAxis("begin_norm_axis", begin_norm_axis, x.dims());
  const int64_t width = common::product(common::slice_ddim(x.dims(), axis, x.dims().size()));
  return {SpanOrEmpty(&x), width, SpanOrEmpty(scale.get_ptr()), epsilon, centred};
}

// With no rows, it writes nothing. `large_output` is like x, or null.
template <typename Context, typename Problem>
void Normalize(const Context& dev_ctx, const Problem& problem,
               [[maybe_unused]] void* large_output) {
  if constexpr (paddle_ext::kIsGpu<Context>) {
    const auto device = DeviceOf(dev_ctx);
    gpu::Normalize(problem, device->scratch(), device->stream());
  } else {
    cpu::PreferHugePages(large_output, problem.x.bytes());
    cpu::Normalize(problem);
  }
}

template <typename Context>
void Forward(const Context& dev_ctx, const norm::Problem& problem, const DenseTensor* bias,
             DenseTensor* out) {
  const norm::Forward forward{problem, SpanOrEmpty(bias), Output(dev_ctx, out).data};
  Normalize(dev_ctx, forward, forward.out);
}

template <typename Context>
void Backward(const Context& dev_ctx, const norm::Problem& problem, const DenseTensor& out_grad,
              DenseTensor* x_grad, DenseTensor* scale_grad, DenseTensor* bias_grad) {
  const norm::Backward backward{problem, SpanOrEmpty(&out_grad).data, Output(dev_ctx, x_grad).data,
                                Output(dev_ctx, scale_grad), Output(dev_ctx, bias_grad)};
  if (problem.x.size > 0) {
    Normalize(dev_ctx, backward, backward.x_grad);
  } else {
    const auto device = DeviceOf(dev_ctx);
    device->Zero(backward.scale_grad);
    device->Zero(backward.bias_grad);
  }
}

}  // namespace

template <typename T, typename Context>
void LayerNormKernel(const Context& dev_ctx, const DenseTensor& x, const OptionalTensor& scale,
                     const OptionalTensor& bias, double epsilon, int begin_norm_axis,
                     DenseTensor* out) {
  Forward(dev_ctx, Describe(x, scale, epsilon, begin_norm_axis, /*centred=*/true), bias.get_ptr(),
          out);
}

template <typename T, typename Context>
void LayerNormGradKernel(const Context& dev_ctx, const DenseTensor& x, const OptionalTensor& scale,
                         const OptionalTensor& bias, const DenseTensor& out_grad, double epsilon,
                         int begin_norm_axis, DenseTensor* x_grad, DenseTensor* scale_grad,
                         DenseTensor* bias_grad) {
  Backward(dev_ctx, Describe(x, scale, epsilon, begin_norm_axis, /*centred=*/true), out_grad,
           x_grad, scale ? scale_grad : nullptr, bias ? bias_grad : nullptr);
}

template <typename T, typename Context>
void RmsNormKernel(const Context& dev_ctx, const DenseTensor& x, const OptionalTensor& scale,
                   double epsilon, int begin_norm_axis, DenseTensor* out) {
  Forward(dev_ctx, Describe(x, scale, epsilon, begin_norm_axis, /*centred=*/false), nullptr, out);
}

template <typename T, typename Context>
void RmsNormGradKernel(const Context& dev_ctx, const DenseTensor& x, const OptionalTensor& scale,
                       const DenseTensor& out_grad, double epsilon, int begin_norm_axis,
                       DenseTensor* x_grad, DenseTensor* scale_grad) {
  Backward(dev_ctx, Describe(x, scale, epsilon, begin_norm_axis, /*centred=*/false), out_grad,
           x_grad, scale ? scale_grad : nullptr, nullptr);
}

PADDLE_EXT_INSTANTIATE_BOTH(LayerNormKernel);
PADDLE_EXT_INSTANTIATE_BOTH(LayerNormGradKernel);
PADDLE_EXT_INSTANTIATE_BOTH(RmsNormKernel);
PADDLE_EXT_INSTANTIATE_BOTH(RmsNormGradKernel);

}  // namespace ext_ops
