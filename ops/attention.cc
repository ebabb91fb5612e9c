#include "kernels/cpu/attention/attention.h"

#include <algorithm>
#include <array>

#include "generated/ops.h"
#include "kernels/cpu/mask/draw.h"
#include "ops/paddle_softmax.h"
#include "paddle/phi/core/generator.h"
#include "runtime/device/device.h"
#include "runtime/device/tensors.h"

namespace ext_ops {
namespace {

namespace attention = paddle_ext::attention;
using phi::DenseTensor;
using OptionalTensor = paddle::optional<DenseTensor>;

attention::Heads HeadsOf(const DenseTensor* x, int head_axis) {
  if (x == nullptr) return {};
  const phi::DDim& dims = x->dims();
  return {paddle_ext::SpanOrEmpty(x), dims[head_axis], dims[3 - head_axis], dims[3],
          head_axis == 1};
}

attention::Heads AllocatedHeads(const phi::CPUContext& dev_ctx, DenseTensor* x, int head_axis) {
  if (x != nullptr) dev_ctx.Alloc(x, x->dtype());
  const attention::Heads heads = HeadsOf(x, head_axis);
  paddle_ext::cpu::PreferHugePages(heads.span.data, heads.span.bytes());
  return heads;
}

attention::Mask MaskOf(const OptionalTensor& mask) {
  if (!mask || mask->numel() == 0) return {};
  std::array<int64_t, 4> sizes{1, 1, 1, 1};
  const phi::DDim& dims = mask->dims();
  std::copy_n(dims.Get(), dims.size(), sizes.end() - dims.size());
  const bool is_added = mask->dtype() == phi::DataType::FLOAT32;
  return {is_added ? mask->data<float>() : nullptr,
          is_added ? nullptr : static_cast<const uint8_t*>(mask->data()),
          sizes[0],
          sizes[1],
          sizes[2],
          sizes[3]};
}

attention::Problem DescribeAttention(const phi::CPUContext& dev_ctx, const DenseTensor& q,
                                     const DenseTensor& k, const DenseTensor& v,
                                     const OptionalTensor& mask, const OptionalTensor& kept,
                                     float scale, bool causal, float masked_score, float keep,
                                     const std::vector<int>& head_axes, bool is_test) {
  return {q.dims()[0],
          HeadsOf(&q, head_axes[0]),
          HeadsOf(&k, head_axes[1]),
          HeadsOf(&v, head_axes[2]),
          scale,
          MaskOf(mask),
          causal,
          masked_score,
          kept && !is_test && kept->numel() > 0 ? kept->data<uint8_t>() : nullptr,
          keep,
          [&dev_ctx](float* row, int64_t size) { PaddleSoftmax(dev_ctx, row, size); }};
}

bool IsEmpty(const attention::Problem& problem) {
  return problem.q.span.size == 0 || problem.v.span.size == 0;
}

void ZeroHeads(const phi::CPUContext& dev_ctx, const attention::Heads& x) {
  if (x.span.size > 0) paddle_ext::DeviceOf(dev_ctx)->Zero(x.span);
}

}  // namespace

template <typename T, typename Context>
void AttentionKernel(const Context& dev_ctx, const DenseTensor& q, const DenseTensor& k,
                     const DenseTensor& v, const OptionalTensor& mask, const OptionalTensor& kept,
                     float scale, bool causal, float masked_score, float keep,
                     const std::vector<int>& head_axes, bool is_test, DenseTensor* out) {
  const attention::Forward problem{DescribeAttention(dev_ctx, q, k, v, mask, kept, scale, causal,
                                                     masked_score, keep, head_axes, is_test),
                                   AllocatedHeads(dev_ctx, out, head_axes[3])};
  if (IsEmpty(problem)) {
    ZeroHeads(dev_ctx, problem.out);
  } else {
    paddle_ext::cpu::Attend(problem);
  }
}

template <typename T, typename Context>
void AttentionGradKernel(const Context& dev_ctx, const DenseTensor& q, const DenseTensor& k,
                         const DenseTensor& v, const OptionalTensor& mask,
                         const OptionalTensor& kept, const DenseTensor& out_grad, float scale,
                         bool causal, float masked_score, float keep,
                         const std::vector<int>& head_axes, bool is_test, DenseTensor* q_grad,
                         DenseTensor* k_grad, DenseTensor* v_grad) {
  const attention::Backward problem{
      DescribeAttention(dev_ctx, q, k, v, mask, kept, scale, causal, masked_score, keep, head_axes,
                        is_test),
      HeadsOf(&out_grad, head_axes[3]), AllocatedHeads(dev_ctx, q_grad, head_axes[0]),
      AllocatedHeads(dev_ctx, k_grad, head_axes[1]), AllocatedHeads(dev_ctx, v_grad, head_axes[2])};
  if (IsEmpty(problem)) {
    for (const auto& each : {problem.q_grad, problem.k_grad, problem.v_grad})
      ZeroHeads(dev_ctx, each);
  } else {
    paddle_ext::cpu::Attend(problem);
  }
}

template <typename T, typename Context>
void AttentionDropoutKernel(const Context& dev_ctx, const DenseTensor& /*q*/, const DenseTensor& k,
                            const OptionalTensor& seed_tensor, float rate,
                            const std::vector<int>& head_axes, bool is_test, DenseTensor* kept) {
  auto* bits = dev_ctx.template Alloc<uint8_t>(kept);
  if (kept->numel() == 0) return;
  if (is_test) {
    std::fill_n(bits, kept->numel(), 0);
    return;
  }
  const int seed = seed_tensor ? *seed_tensor->data<int>() : 0;
  const auto engine =
      seed != 0 ? std::make_shared<std::mt19937_64>(seed) : dev_ctx.GetGenerator()->GetCPUEngine();
  paddle_ext::cpu::DrawMask(bits, kept->numel() / kept->dims()[3], k.dims()[3 - head_axes[1]], rate,
                            *engine);
}

PADDLE_EXT_INSTANTIATE(AttentionKernel);
PADDLE_EXT_INSTANTIATE(AttentionGradKernel);
PADDLE_EXT_INSTANTIATE(AttentionDropoutKernel);

}  // namespace ext_ops
