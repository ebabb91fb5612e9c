#include "infermeta/optim.h"

#include <cmath>
#include <limits>

#include "generated/infer_meta.h"

namespace ext_ops {
namespace {

namespace optim = paddle_ext::optim;
namespace meta = paddle_ext::meta;
using paddle_ext::Fail;
using paddle_ext::TypeError;
using phi::DataType;

// Returns the dtype of the half parameters, if there are any.
DataType CheckParams(const meta::TensorList& params) {
  DataType half = DataType::UNDEFINED;
  for (size_t i = 0; i < params.size(); ++i) {
    const phi::MetaTensor& param = *params[i];
    const DataType dtype = param.dtype();
    if (dtype == DataType::UNDEFINED) Fail("param[", i, "] has no data");
    if (dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16) {
      if (half != DataType::UNDEFINED && half != dtype) {
        Fail<TypeError>("param[", i, "] has dtype ", meta::Show(dtype), ", but an earlier one has ",
                        meta::Show(half), "; use one half type");
      }
      half = dtype;
    } else if (dtype != DataType::FLOAT32) {
      Fail<TypeError>("param[", i, "] has dtype ", meta::Show(dtype),
                      ", which is not supported; use float32, float16, bfloat16");
    }
    if (const int64_t numel = meta::Numel(param); numel <= 0) {
      Fail("param[", i, numel == 0 ? "] is empty" : "] has an unknown dimension", ": its shape is ",
           meta::Show(param.dims()));
    }
  }
  return half;
}

void CheckGrads(const meta::TensorList& params, const meta::TensorList& grads,
                bool may_be_float32 = true) {
  for (size_t i = 0; i < grads.size(); ++i) {
    const phi::MetaTensor& param = *params[i];
    const phi::MetaTensor& grad = *grads[i];
    const bool unallocated =
        grad.dtype() == DataType::UNDEFINED || (meta::Ndim(grad) == 1 && grad.numel() == 0);
    if (unallocated) continue;
    const bool is_master = may_be_float32 && grad.dtype() == DataType::FLOAT32;
    if (grad.dtype() != param.dtype() && !is_master) {
      Fail<TypeError>("grad[", i, "] has dtype ", meta::Show(grad.dtype()), ", but param[", i,
                      "] has ", meta::Show(param.dtype()));
    }
    if (!meta::MayEqual(grad.dims(), param.dims())) {
      Fail("grad[", i, "] has shape ", meta::Show(grad.dims()), ", but param[", i, "] has ",
           meta::Show(param.dims()));
    }
  }
}

bool IsFlag(int value) { return value == 0 || value == 1; }

// A list with one valid item for each parameter, or empty for the default.
template <typename T, typename IsValid>
void CheckPerParam(const char* name, const std::vector<T>& values, size_t count, const char* valid,
                   const IsValid& is_valid) {
  if (!values.empty() && values.size() != count) {
    Fail("expected len(", name, ") == len(param), got len(", name, ") = ", values.size(),
         ", len(param) = ", count);
  }
  for (size_t i = 0; i < values.size(); ++i) {
    if (!is_valid(values[i])) Fail(name, "[", i, "] must be ", valid, ", got ", values[i]);
  }
}

}  // namespace

optim::Layout PlanFlatLayout(const std::vector<phi::MetaTensor>& params,
                             const std::vector<int>& apply_weight_decay, int alignment, int rank,
                             int nranks) {
  std::vector<optim::ParamSpec> specs;
  specs.reserve(params.size());
  for (size_t i = 0; i < params.size(); ++i) {
    specs.push_back({params[i].numel(), params[i].dtype() != DataType::FLOAT32,
                     apply_weight_decay.empty() || apply_weight_decay[i] != 0});
  }
  return optim::PlanLayout(specs, alignment, rank, nranks);
}

void LambInitInferMeta(const meta::TensorList& param,
                       const paddle::optional<meta::TensorList>& grad,
                       const std::vector<int>& apply_weight_decay, int alignment, int rank,
                       int nranks, bool use_global_beta_pow, bool shard_grads,
                       phi::MetaTensor* fp32_fused_param, phi::MetaTensor* fp32_fused_grad,
                       phi::MetaTensor* fp16_fused_param, phi::MetaTensor* fp16_fused_grad,
                       phi::MetaTensor* moment1, phi::MetaTensor* moment2,
                       phi::MetaTensor* beta1_pow, phi::MetaTensor* beta2_pow,
                       phi::MetaTensor* fused_param_offsets,
                       phi::MetaTensor* fp32_shard_fused_param_offsets,
                       phi::MetaTensor* fp16_shard_fused_param_offsets,
                       std::vector<phi::MetaTensor*> master_param_out) {
  const DataType half = CheckParams(param);
  if (grad && shard_grads) Fail("grad must be None, as only a shard of it has a buffer");
  if (grad) CheckGrads(param, *grad, /*may_be_float32=*/false);
  CheckPerParam("apply_weight_decay", apply_weight_decay, param.size(), "0 or 1", IsFlag);

  std::vector<phi::MetaTensor> params;
  for (const phi::MetaTensor* tensor : param) params.push_back(*tensor);
  const optim::Layout layout = PlanFlatLayout(params, apply_weight_decay, alignment, rank, nranks);

  const int64_t total = layout.offsets.back();
  meta::Set(fp32_fused_param, DataType::FLOAT32, {total});
  const int64_t grad_shards = shard_grads ? nranks : 1;
  if (layout.fp32.size > 0) {
    meta::Set(fp32_fused_grad, DataType::FLOAT32, {layout.fp32.size / grad_shards});
  }
  if (layout.half.size > 0) {
    meta::Set(fp16_fused_param, half, {layout.half.size});
    meta::Set(fp16_fused_grad, half, {layout.half.size / grad_shards});
  }
  for (size_t i = 0; i < master_param_out.size(); ++i) {
    meta::Set(master_param_out[i], DataType::FLOAT32, common::vectorize(param[i]->dims()));
  }
  for (phi::MetaTensor* moment : {moment1, moment2}) {
    meta::Set(moment, DataType::FLOAT32, {layout.shard_size()});
  }
  for (phi::MetaTensor* beta_pow : {beta1_pow, beta2_pow}) {
    meta::Set(beta_pow, DataType::FLOAT32, {use_global_beta_pow ? 1 : meta::Len(param)});
  }
  const DataType index =
      total > std::numeric_limits<int32_t>::max() ? DataType::INT64 : DataType::INT32;
  meta::Set(fused_param_offsets, index, {meta::Len(layout.offsets)});
  meta::Set(fp32_shard_fused_param_offsets, index, {meta::Len(layout.fp32.shard.offsets)});
  meta::Set(fp16_shard_fused_param_offsets, index, {meta::Len(layout.half.shard.offsets)});
}

void LambInferMeta(const meta::TensorList& param, const meta::TensorList& grad,
                   const std::vector<float>& lr_ratios, const std::vector<float>& weight_decays) {
  CheckParams(param);
  CheckGrads(param, grad);
  const auto is_finite = [](float value) { return std::isfinite(value); };
  CheckPerParam("lr_ratios", lr_ratios, param.size(), "finite", is_finite);
  CheckPerParam("weight_decays", weight_decays, param.size(), "finite", is_finite);
}

void StepInferMeta(const meta::TensorList& param, const meta::TensorList& grad,
                   const std::vector<float>& lr_ratios, const std::vector<float>& weight_decays,
                   const std::vector<float>& beta1s, const std::vector<float>& beta2s,
                   const std::vector<float>& epsilons, float max_global_grad_norm,
                   float max_tensor_grad_norm, const std::vector<float>& grad_bounds,
                   const std::vector<int>& need_clip) {
  LambInferMeta(param, grad, lr_ratios, weight_decays);
  const auto is_beta = [](float value) { return 0 <= value && value < 1; };
  CheckPerParam("beta1s", beta1s, param.size(), "in [0, 1)", is_beta);
  CheckPerParam("beta2s", beta2s, param.size(), "in [0, 1)", is_beta);
  CheckPerParam("epsilons", epsilons, param.size(), "finite and at least 0",
                [](float value) { return value >= 0 && std::isfinite(value); });
  CheckPerParam("need_clip", need_clip, param.size(), "0 or 1", IsFlag);
  if (std::isnan(max_tensor_grad_norm)) Fail("max_tensor_grad_norm is not a number");
  if (max_tensor_grad_norm > 0 && max_global_grad_norm > 0) {
    Fail("give max_tensor_grad_norm or max_global_grad_norm, but not both");
  }
  const bool is_range = grad_bounds.size() == 2 && grad_bounds[0] <= grad_bounds[1];
  if (!grad_bounds.empty() && !is_range) {
    Fail("grad_bounds must be the least value and then the greatest");
  }
}

}  // namespace ext_ops
