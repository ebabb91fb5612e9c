#include <algorithm>

#include "generated/ops.h"
#include "infermeta/optim.h"
#include "ops/optim/flat_buffer.h"
#include "runtime/device/tensors.h"

namespace ext_ops {
namespace {

using paddle_ext::Device;
using phi::DenseTensor;

// Always fresh memory. When a startup program runs again, parameters may still view the old.
// Buffers with another `lane` start elsewhere in a page. A CPU that compares only those bits makes
// each load wait for the store to the previous buffer, which costs a step 15%.
void AllocateZeros(Device* device, int64_t lane, DenseTensor* tensor) {
  constexpr int64_t kLaneBytes = 1024;
  if (tensor == nullptr) return;
  const int64_t skipped = lane * kLaneBytes / SizeOf(paddle_ext::ElementOf(tensor->dtype()));
  DenseTensor block;
  block.Resize({skipped + tensor->numel()});
  device->context().Alloc(&block, tensor->dtype());
  device->Zero(paddle_ext::SpanOf(&block));
  paddle_ext::PointInto(block, skipped, tensor->dims(), tensor);
}

void Fill(Device* device, float value, DenseTensor* tensor) {
  device->Fill(device->context().Alloc<float>(tensor), tensor->numel(), value);
}

template <typename Indices>
void WriteIndices(const phi::DeviceContext& dev_ctx, const Indices& indices, DenseTensor* tensor) {
  if (tensor->dtype() == phi::DataType::INT64) {
    std::copy(indices.begin(), indices.end(), dev_ctx.HostAlloc<int64_t>(tensor));
  } else {
    std::copy(indices.begin(), indices.end(), dev_ctx.HostAlloc<int32_t>(tensor));
  }
}

}  // namespace

template <typename T, typename Context>
void DistributedFusedLambInitKernel(
    const Context& dev_ctx, const std::vector<const DenseTensor*>& param,
    const paddle::optional<std::vector<const DenseTensor*>>& grad, float beta1, float beta2,
    const std::vector<int>& apply_weight_decay, int alignment, int rank, int nranks,
    bool /*use_global_beta_pow*/, DenseTensor* fp32_fused_param, DenseTensor* fp32_fused_grad,
    DenseTensor* fp16_fused_param, DenseTensor* fp16_fused_grad, DenseTensor* moment1,
    DenseTensor* moment2, DenseTensor* beta1_pow, DenseTensor* beta2_pow,
    DenseTensor* fused_param_offsets, DenseTensor* fp32_shard_fused_param_offsets,
    DenseTensor* fp16_shard_fused_param_offsets, DenseTensor* param_info, DenseTensor* param_order,
    std::vector<DenseTensor*> param_out, std::vector<DenseTensor*> master_param_out,
    std::vector<DenseTensor*> grad_out, DenseTensor* global_scale, DenseTensor* step) {
  RequireDistinctParams(param);
  const paddle_ext::optim::Layout layout =
      PlanFlatLayout({param.begin(), param.end()}, apply_weight_decay, alignment, rank, nranks);

  const auto device = paddle_ext::DeviceOf(dev_ctx);
  for (DenseTensor* buffer : {fp32_fused_param, fp16_fused_param, step}) {
    AllocateZeros(device.get(), 0, buffer);
  }
  AllocateZeros(device.get(), 1, moment1);
  AllocateZeros(device.get(), 2, moment2);
  for (DenseTensor* grads : {fp32_fused_grad, fp16_fused_grad})
    AllocateZeros(device.get(), 3, grads);
  Fill(device.get(), beta1, beta1_pow);
  Fill(device.get(), beta2, beta2_pow);
  if (!global_scale->initialized()) Fill(device.get(), 1.0F, global_scale);
  WriteIndices(dev_ctx, layout.offsets, fused_param_offsets);
  WriteIndices(dev_ctx, layout.fp32.shard.offsets, fp32_shard_fused_param_offsets);
  WriteIndices(dev_ctx, layout.half.shard.offsets, fp16_shard_fused_param_offsets);
  WriteIndices(dev_ctx, layout.ParamInfo(), param_info);
  WriteIndices(dev_ctx, layout.order, param_order);

  std::vector<Member> members;
  for (int64_t position = 0; position < layout.half.positions.end; ++position) {
    const int64_t i = layout.order[position];
    const bool half = position >= layout.half.positions.begin;
    const int64_t begin = layout.offsets[position] - (half ? layout.fp32.size : 0);
    const phi::DDim dims = param[i]->dims();
    members.push_back(
        {param[i], param_out[i], half ? fp16_fused_param : fp32_fused_param, begin, dims});
    if (grad) {
      members.push_back(
          {(*grad)[i], grad_out[i], half ? fp16_fused_grad : fp32_fused_grad, begin, dims});
    }
    paddle_ext::PointInto(*fp32_fused_param, layout.offsets[position], dims, master_param_out[i]);
  }
  Adopt(device.get(), members);
  device->Convert(paddle_ext::SpanOf(fp32_fused_param).Part(layout.fp32.size, layout.half.size),
                  paddle_ext::SpanOf(fp16_fused_param));
}

PADDLE_EXT_INSTANTIATE_BOTH(DistributedFusedLambInitKernel);

}  // namespace ext_ops
