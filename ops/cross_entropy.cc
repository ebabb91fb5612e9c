#include "kernels/loss/cross_entropy.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "generated/ops.h"
#include "kernels/cpu/loss/loss.h"
#include "kernels/gpu/loss/loss.h"
#include "ops/accumulate_parts.h"
#include "ops/paddle_softmax.h"
#include "paddle/phi/api/include/api.h"
#include "runtime/device/device.h"
#include "runtime/device/tensors.h"

namespace ext_ops {

using paddle_ext::SpanOrEmpty;

namespace cross_entropy {
namespace {

namespace loss = paddle_ext::loss;
using paddle_ext::Element;
using paddle_ext::kIsGpu;
using paddle_ext::Span;
using phi::DenseTensor;
using Optional = paddle::optional<DenseTensor>;

template <typename Context>
class Backend final : public loss::Backend {
 public:
  Backend(const Context& context, phi::DataType dtype)
      : context_(context), device_(paddle_ext::DeviceOf(context)), dtype_(dtype) {}

  // Empty for an output that nobody wants.
  Span Output(DenseTensor* tensor) const {
    if (tensor == nullptr) return {};
    context_.Alloc(tensor, tensor->dtype());
    const Span span = SpanOrEmpty(tensor);
    if constexpr (!kIsGpu<Context>) paddle_ext::cpu::PreferHugePages(span.data, span.bytes());
    return span;
  }

  // `tensor` holds To, or else Narrow.
  template <typename To, typename Narrow>
  std::vector<To> Download(const DenseTensor& tensor) const {
    const Span span = SpanOrEmpty(&tensor);
    const auto as = [&](auto zero) {
      std::vector<decltype(zero)> values(span.size);
      if (span.size > 0) device_->Download(values.data(), span.data, span.bytes());
      return std::vector<To>(values.begin(), values.end());
    };
    return paddle_ext::SizeOf(span.element) == sizeof(To) ? as(To{}) : as(Narrow{});
  }

  Span Allocate(int64_t size, Element element) override {
    DenseTensor& tensor = memory_.emplace_back();
    tensor.Resize({size * paddle_ext::SizeOf(element)});
    return {context_.Alloc(&tensor, phi::DataType::UINT8), size, element};
  }
  void Upload(Span to, const void* host) override { device_->Upload(to.data, host, to.bytes()); }
  void Zero(Span to) override {
    if (to.size > 0) device_->Zero(to);
  }
  bool SeesNonFinite(Span values) override {
    const auto has = [&](const auto* first) {
      return !std::all_of(first, first + values.size, [](auto x) { return std::isfinite(x); });
    };
    if (kIsGpu<Context>) return false;
    if (values.element == Element::kFloat64) return has(static_cast<const double*>(values.data));
    return values.element == Element::kFloat32 && has(static_cast<const float*>(values.data));
  }

  void Multiply(Span out, const loss::Operand& a, const loss::Operand& b, bool adds) override {
    if constexpr (kIsGpu<Context>) {
      const paddle::Tensor product =
          paddle::experimental::matmul(TensorOf(a), TensorOf(b), a.transposed, b.transposed);
      Run(loss::Scaling{out, SpanOrEmpty(static_cast<DenseTensor*>(product.impl().get())), 1,
                        adds});
    } else {
      paddle_ext::cpu::Multiply(out, a, b, adds);
    }
  }

  void Run(const loss::Softmax& softmax) override {
    if constexpr (!kIsGpu<Context>) {
      if (std::isfinite(softmax.floor)) {  // then the op stands in for Paddle's
        paddle_ext::cpu::Run(softmax,
                             [&](float* row, int64_t size) { PaddleSoftmax(context_, row, size); });
        return;
      }
    }
    RunStep(softmax);
  }
  void Run(const loss::RowMove& move) override { RunStep(move); }
  void Run(const loss::Scaling& scaling) override { RunStep(scaling); }
  void Run(const loss::Summary& summary) override { RunStep(summary); }

 private:
  template <typename Step>
  void RunStep(const Step& step) const {
    if constexpr (kIsGpu<Context>) {
      paddle_ext::gpu::Run(step, device_->stream());
    } else {
      paddle_ext::cpu::Run(step);
    }
  }

  paddle::Tensor TensorOf(const loss::Operand& operand) const {
    const auto borrowed = std::make_shared<phi::Allocation>(
        operand.values.data, operand.values.bytes(), context_.GetPlace());
    const phi::DenseTensorMeta meta(dtype_, {operand.rows, operand.columns});
    return paddle::Tensor(std::make_shared<DenseTensor>(borrowed, meta));
  }

  const Context& context_;
  decltype(paddle_ext::DeviceOf(context_)) device_;
  phi::DataType dtype_;
  std::vector<DenseTensor> memory_;
};

template <typename Context>
loss::Problem Describe(const Backend<Context>& backend, const DenseTensor& x,
                       const DenseTensor& weight, const DenseTensor& label, const Optional& bias,
                       bool transpose_weight, int64_t ignore_index, double label_smoothing,
                       double floor) {
  return {SpanOrEmpty(&x),
          {SpanOrEmpty(&weight), weight.dims()[0], weight.dims()[1], transpose_weight},
          SpanOrEmpty(bias.get_ptr()),
          backend.template Download<int64_t, int32_t>(label),
          ignore_index,
          label_smoothing,
          floor};
}

}  // namespace
}  // namespace cross_entropy

template <typename T, typename Context>
void LinearCrossEntropyKernel(const Context& dev_ctx, const phi::DenseTensor& x,
                              const phi::DenseTensor& weight, const phi::DenseTensor& label,
                              const cross_entropy::Optional& bias, bool transpose_weight,
                              int64_t ignore_index, double label_smoothing, double floor,
                              bool prepare_x, bool prepare_weight, phi::DenseTensor* loss,
                              phi::DenseTensor* prepared_x, phi::DenseTensor* prepared_weight,
                              phi::DenseTensor* prepared_bias) {
  cross_entropy::Backend<Context> backend(dev_ctx, x.dtype());
  Forward(&backend,
          Describe(backend, x, weight, label, bias, transpose_weight, ignore_index, label_smoothing,
                   floor),
          backend.Output(loss),
          {backend.Output(prepare_x ? prepared_x : nullptr),
           backend.Output(prepare_weight ? prepared_weight : nullptr),
           backend.Output(prepare_weight && bias ? prepared_bias : nullptr)});
}

template <typename T, typename Context>
void LinearCrossEntropyGradKernel(
    const Context& dev_ctx, const phi::DenseTensor& x, const phi::DenseTensor& weight,
    const phi::DenseTensor& label, const cross_entropy::Optional& bias,
    const cross_entropy::Optional& prepared_x, const cross_entropy::Optional& prepared_weight,
    const cross_entropy::Optional& prepared_bias, const phi::DenseTensor& loss_grad,
    bool transpose_weight, int64_t ignore_index, double label_smoothing, double floor,
    phi::DenseTensor* x_grad, phi::DenseTensor* weight_grad, phi::DenseTensor* bias_grad) {
  cross_entropy::Backend<Context> backend(dev_ctx, x.dtype());
  Backward(&backend,
           Describe(backend, x, weight, label, bias, transpose_weight, ignore_index,
                    label_smoothing, floor),
           {SpanOrEmpty(prepared_x.get_ptr()), SpanOrEmpty(prepared_weight.get_ptr()),
            SpanOrEmpty(prepared_bias.get_ptr())},
           backend.template Download<double, float>(loss_grad),
           {backend.Output(x_grad), backend.Output(weight_grad),
            backend.Output(bias ? bias_grad : nullptr)});
}

template <typename T, typename Context>
void LogitsSummaryKernel(const Context& dev_ctx, const phi::DenseTensor& x,
                         const phi::DenseTensor& weight, const phi::DenseTensor& label,
                         const cross_entropy::Optional& bias, bool transpose_weight,
                         int64_t ignore_index, int64_t classes_before, int64_t classes_after,
                         phi::DenseTensor* summary) {
  cross_entropy::Backend<Context> backend(dev_ctx, x.dtype());
  auto problem = Describe(backend, x, weight, label, bias, transpose_weight, ignore_index, 0, 0);
  problem.classes_before = classes_before;
  problem.classes_after = classes_after;
  Summarize(&backend, problem, backend.Output(summary));
}

template <typename T, typename Context>
void LogitsSummaryGradKernel(const Context& dev_ctx, const phi::DenseTensor& x,
                             const phi::DenseTensor& weight, const phi::DenseTensor& label,
                             const cross_entropy::Optional& bias, const phi::DenseTensor& summary,
                             const phi::DenseTensor& summary_grad, bool transpose_weight,
                             int64_t ignore_index, int64_t classes_before, int64_t classes_after,
                             phi::DenseTensor* x_grad, phi::DenseTensor* weight_grad,
                             phi::DenseTensor* bias_grad) {
  cross_entropy::Backend<Context> backend(dev_ctx, x.dtype());
  auto problem = Describe(backend, x, weight, label, bias, transpose_weight, ignore_index, 0, 0);
  problem.classes_before = classes_before;
  problem.classes_after = classes_after;
  SummarizeBackward(&backend, problem, SpanOrEmpty(&summary), SpanOrEmpty(&summary_grad),
                    {backend.Output(x_grad), backend.Output(weight_grad),
                     backend.Output(bias ? bias_grad : nullptr)});
}

template <typename T, typename Context>
void AccumulateCrossEntropyGradientKernel(
    const Context& dev_ctx, const cross_entropy::Optional& earlier, const phi::DenseTensor& x,
    const phi::DenseTensor& weight, const phi::DenseTensor& label,
    const cross_entropy::Optional& bias, const cross_entropy::Optional& prepared_weight,
    const phi::DenseTensor& loss_grad, bool transpose_weight, int64_t ignore_index,
    double label_smoothing, double floor, int64_t slot, phi::DenseTensor* rest) {
  cross_entropy::Backend<Context> backend(dev_ctx, x.dtype());
  const auto problem = Describe(backend, x, weight, label, bias, transpose_weight, ignore_index,
                                label_smoothing, floor);
  AddPart<T>(dev_ctx, earlier, slot, rest, [&](T* sum, bool is_blank) {
    const paddle_ext::Span total{sum, weight.numel(), problem.weight.values.element};
    Backward(&backend, problem, {{}, SpanOrEmpty(prepared_weight.get_ptr()), {}},
             backend.template Download<double, float>(loss_grad), {{}, total, {}, !is_blank});
  });
}

PADDLE_EXT_INSTANTIATE(AccumulateCrossEntropyGradientKernel);
PADDLE_EXT_INSTANTIATE_BOTH(LogitsSummaryKernel);
PADDLE_EXT_INSTANTIATE_BOTH(LogitsSummaryGradKernel);
PADDLE_EXT_INSTANTIATE_BOTH(LinearCrossEntropyKernel);
PADDLE_EXT_INSTANTIATE_BOTH(LinearCrossEntropyGradKernel);

}  // namespace ext_ops
