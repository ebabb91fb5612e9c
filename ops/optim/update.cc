// The optimizers' ops. They sort their arguments for RunStep.
#include <string>
#include <utility>

#include "generated/ops.h"
#include "ops/optim/step.h"

namespace ext_ops {

namespace optim = paddle_ext::optim;
using phi::DenseTensor;
using OptionalTensor = paddle::optional<DenseTensor>;

template <typename T, typename Context>
void OptimizerStepKernel(
    const Context& dev_ctx, const std::vector<const DenseTensor*>& param,
    const std::vector<const DenseTensor*>& grad, const OptionalTensor& /*fp32_fused_param*/,
    const OptionalTensor& fp32_fused_grad, const OptionalTensor& /*fp16_fused_param*/,
    const OptionalTensor& fp16_fused_grad, const DenseTensor& /*moment1*/,
    const DenseTensor& /*moment2*/, const DenseTensor& /*beta1_pow*/,
    const DenseTensor& /*beta2_pow*/, const DenseTensor& fused_param_offsets,
    const DenseTensor& fp32_shard_fused_param_offsets,
    const DenseTensor& fp16_shard_fused_param_offsets, const DenseTensor& param_info,
    const DenseTensor& param_order, const DenseTensor& learning_rate,
    const DenseTensor& global_scale, const DenseTensor& /*step*/,
    const OptionalTensor& /*fp32_acc_fused_grad*/, const OptionalTensor& /*fp16_acc_fused_grad*/,
    const OptionalTensor& /*acc_step*/, const OptionalTensor& /*acc_has_grad*/,
    const OptionalTensor& skip_update, const OptionalTensor& /*grad_norm*/,
    const OptionalTensor& /*skipped_steps*/, const OptionalTensor& /*moment2_max*/, float beta1,
    float beta2, float epsilon, float max_global_grad_norm, float weight_decay,
    bool clip_after_allreduce, const std::vector<int>& ring_ids, int acc_steps,
    bool use_master_param_norm, bool use_master_acc_grad, bool is_grad_scaled_by_nranks, int rank,
    int nranks, bool use_hierarchical_allreduce, const std::vector<float>& lr_ratios,
    const std::vector<float>& weight_decays, bool adopt_grad, const std::vector<float>& beta1s,
    const std::vector<float>& beta2s, const std::vector<float>& epsilons,
    float max_tensor_grad_norm, const std::vector<float>& grad_bounds,
    const std::vector<int>& need_clip, int part_group_id, const std::vector<int>& model_params,
    const std::vector<int>& copies, const std::string& phase, const std::string& rule,
    DenseTensor* fp32_fused_param_out, DenseTensor* fp16_fused_param_out, DenseTensor* moment1_out,
    DenseTensor* moment2_out, DenseTensor* beta1_pow_out, DenseTensor* beta2_pow_out,
    std::vector<DenseTensor*> param_out, std::vector<DenseTensor*> grad_out, DenseTensor* found_inf,
    DenseTensor* step_out, DenseTensor* fp32_acc_fused_grad_out,
    DenseTensor* fp16_acc_fused_grad_out, DenseTensor* acc_step_out, DenseTensor* stop_update,
    DenseTensor* acc_has_grad_out, DenseTensor* grad_norm_out, DenseTensor* skipped_steps_out,
    DenseTensor* moment2_max_out) {
  const StepTensors tensors{
      {param, std::move(param_out)},
      {grad, std::move(grad_out)},
      {fused_param_offsets, fp32_shard_fused_param_offsets, fp16_shard_fused_param_offsets,
       param_info, param_order},
      {fp32_fused_param_out, fp32_fused_grad.get_ptr(), fp32_acc_fused_grad_out},
      {fp16_fused_param_out, fp16_fused_grad.get_ptr(), fp16_acc_fused_grad_out},
      {moment1_out, moment2_out, moment2_max_out, beta1_pow_out, beta2_pow_out},
      {acc_step_out, acc_has_grad_out, stop_update},
      {learning_rate, global_scale, skip_update.get_ptr()},
      {step_out, found_inf, grad_norm_out, skipped_steps_out}};
  const optim::Bounds bounds =
      grad_bounds.empty() ? optim::Bounds{} : optim::Bounds{grad_bounds[0], grad_bounds[1]};
  const StepSettings settings{
      {max_global_grad_norm, max_tensor_grad_norm, bounds, clip_after_allreduce,
       is_grad_scaled_by_nranks, use_master_param_norm, acc_steps, ParsePhase(phase),
       optim::RuleNamed(rule)},
      {ring_ids, rank, nranks, use_hierarchical_allreduce, part_group_id, model_params, copies},
      {{lr_ratios, 1},
       {weight_decays, weight_decay},
       {beta1s, beta1},
       {beta2s, beta2},
       {epsilons, epsilon},
       {need_clip, 1}},
      use_master_acc_grad,
      adopt_grad};
  RunStep(dev_ctx, tensors, settings);
}

// The op that has the stock one's name keeps its arguments, which saved programs hold.
template <typename T, typename Context>
void DistributedFusedLambKernel(
    const Context& dev_ctx, const std::vector<const DenseTensor*>& param,
    const std::vector<const DenseTensor*>& grad, const OptionalTensor& fp32_fused_param,
    const OptionalTensor& fp32_fused_grad, const OptionalTensor& fp16_fused_param,
    const OptionalTensor& fp16_fused_grad, const DenseTensor& moment1, const DenseTensor& moment2,
    const DenseTensor& beta1_pow, const DenseTensor& beta2_pow,
    const DenseTensor& fused_param_offsets, const DenseTensor& fp32_shard_fused_param_offsets,
    const DenseTensor& fp16_shard_fused_param_offsets, const DenseTensor& param_info,
    const DenseTensor& param_order, const DenseTensor& learning_rate,
    const DenseTensor& global_scale, const DenseTensor& step,
    const OptionalTensor& fp32_acc_fused_grad, const OptionalTensor& fp16_acc_fused_grad,
    const OptionalTensor& acc_step, const OptionalTensor& acc_has_grad,
    const OptionalTensor& skip_update, const OptionalTensor& grad_norm,
    const OptionalTensor& skipped_steps, float beta1, float beta2, float epsilon,
    float max_global_grad_norm, float weight_decay, bool clip_after_allreduce,
    const std::vector<int>& ring_ids, int acc_steps, bool use_master_param_norm,
    bool use_master_acc_grad, bool is_grad_scaled_by_nranks, int rank, int nranks,
    bool use_hierarchical_allreduce, const std::vector<float>& lr_ratios,
    const std::vector<float>& weight_decays, bool adopt_grad, DenseTensor* fp32_fused_param_out,
    DenseTensor* fp16_fused_param_out, DenseTensor* moment1_out, DenseTensor* moment2_out,
    DenseTensor* beta1_pow_out, DenseTensor* beta2_pow_out, std::vector<DenseTensor*> param_out,
    std::vector<DenseTensor*> grad_out, DenseTensor* found_inf, DenseTensor* step_out,
    DenseTensor* fp32_acc_fused_grad_out, DenseTensor* fp16_acc_fused_grad_out,
    DenseTensor* acc_step_out, DenseTensor* stop_update, DenseTensor* acc_has_grad_out,
    DenseTensor* grad_norm_out, DenseTensor* skipped_steps_out) {
  // Programs of version 0.1 describe a part at the end of ring_ids.
  const bool is_part = ring_ids.size() > 3;
  const int part_group_id = is_part ? ring_ids[3] : -1;
  const std::vector<int> copies(is_part ? ring_ids.begin() + 4 : ring_ids.end(), ring_ids.end());
  OptimizerStepKernel<T>(
      dev_ctx, param, grad, fp32_fused_param, fp32_fused_grad, fp16_fused_param, fp16_fused_grad,
      moment1, moment2, beta1_pow, beta2_pow, fused_param_offsets, fp32_shard_fused_param_offsets,
      fp16_shard_fused_param_offsets, param_info, param_order, learning_rate, global_scale, step,
      fp32_acc_fused_grad, fp16_acc_fused_grad, acc_step, acc_has_grad, skip_update, grad_norm,
      skipped_steps, paddle::none, beta1, beta2, epsilon, max_global_grad_norm, weight_decay,
      clip_after_allreduce, ring_ids, acc_steps, use_master_param_norm, use_master_acc_grad,
      is_grad_scaled_by_nranks, rank, nranks, use_hierarchical_allreduce, lr_ratios, weight_decays,
      adopt_grad, {}, {}, {}, -1, {}, {}, part_group_id, {}, copies, "", optim::Lamb::kName,
      fp32_fused_param_out, fp16_fused_param_out, moment1_out, moment2_out, beta1_pow_out,
      beta2_pow_out, std::move(param_out), std::move(grad_out), found_inf, step_out,
      fp32_acc_fused_grad_out, fp16_acc_fused_grad_out, acc_step_out, stop_update, acc_has_grad_out,
      grad_norm_out, skipped_steps_out, nullptr);
}

PADDLE_EXT_INSTANTIATE_BOTH(OptimizerStepKernel);
PADDLE_EXT_INSTANTIATE_BOTH(DistributedFusedLambKernel);

}  // namespace ext_ops
