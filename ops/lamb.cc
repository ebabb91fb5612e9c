#include <array>
#include <cstring>
#include <initializer_list>
#include <string>
#include <utility>

#include "generated/ops.h"
#include "ops/flat_buffer.h"
#include "ops/lamb_state.h"
#include "ops/lamb_topology.h"
#include "runtime/device/tensors.h"
#include "runtime/op/warn.h"

namespace ext_ops {
namespace {

namespace lamb = paddle_ext::lamb;
using paddle_ext::SpanOf;
using phi::DataType;
using phi::DenseTensor;
using OptionalTensor = paddle::optional<DenseTensor>;

template <typename T>
T* DataOf(DenseTensor* tensor) {
  return tensor != nullptr ? tensor->data<T>() : nullptr;
}

struct FlatTensors {
  const DenseTensor* weights;
  const DenseTensor* grads;
  const DenseTensor* accumulated;
};

std::array<lamb::GroupBuffers, 2> GroupBuffersOf(const lamb::Layout& layout,
                                                 const std::array<FlatTensors, 2>& flat,
                                                 DenseTensor* moment1, DenseTensor* moment2) {
  std::array<lamb::GroupBuffers, 2> buffers;
  int64_t start = 0;
  int64_t moments = 0;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const lamb::Group& group = i == 0 ? layout.fp32 : layout.half;
    const lamb::Range shard = group.shard.elements;
    buffers[i] = {SpanOf(flat[i].weights).Part(0, group.size),
                  SpanOf(flat[i].grads),
                  SpanOf(flat[i].accumulated),
                  static_cast<float*>(SpanOf(flat[0].weights).data) + start,
                  {shard.begin - start, shard.end - start},
                  moment1->data<float>() + moments,
                  moment2->data<float>() + moments};
    start += group.size;
    moments += shard.size();
  }
  return buffers;
}

// Without their gradients.
std::vector<lamb::Param> PlaceParams(const lamb::Layout& layout,
                                     const std::vector<const DenseTensor*>& param,
                                     const std::vector<float>& rates,
                                     const std::vector<float>& decays, float default_decay) {
  std::vector<lamb::Param> params(param.size());
  for (const lamb::Group* group : {&layout.fp32, &layout.half}) {
    for (int64_t position = group->positions.begin; position < group->positions.end; ++position) {
      lamb::Param& entry = params[position];
      const int64_t i = entry.index = layout.order[position];
      const int64_t begin = layout.offsets[position] - layout.offsets[group->positions.begin];
      entry.half = group == &layout.half;
      entry.elements = {begin, begin + param[i]->numel()};
      if (!rates.empty()) entry.rate = rates[i];
      // Right for the parameters that this rank holds, which are all that it updates.
      if (position < group->shard.positions.begin + group->local_decayed)
        entry.decay = default_decay;
      if (!decays.empty()) entry.decay = decays[i];
    }
  }
  return params;
}

void RequireDistinct(const char* names, const DenseTensor& first, const DenseTensor& second) {
  if (first.data() == second.data()) paddle_ext::Fail(names, " are the same tensor");
}

bool IsReadableInPlace(const DenseTensor& grad, const FlatTensors& flat) {
  return grad.meta().is_contiguous() && !Overlaps(grad, *flat.grads) &&
         !Overlaps(grad, *flat.weights);
}

struct InPlaceList {
  std::vector<const DenseTensor*> in;
  std::vector<DenseTensor*> out;
};

// Points the problem at each gradient, and returns the tensors that must move into the flat
// buffers. Loading weights, clearing gradients and the like can end a view, so every step looks.
std::vector<Member> LocateTensors(const std::array<FlatTensors, 2>& flat, const InPlaceList& param,
                                  const InPlaceList& grad, bool adopt_grad,
                                  lamb::Problem* problem) {
  std::vector<Member> strays;
  const bool must_copy =
      adopt_grad || (problem->nranks > 1 && problem->options.accumulation_steps == 1);
  for (lamb::Param& entry : problem->params) {
    const int64_t i = entry.index;
    const int64_t begin = entry.elements.begin;
    const FlatTensors& home = flat[entry.half ? 1 : 0];
    if (!IsViewAt(*param.in[i], *home.weights, begin)) {
      strays.push_back({param.in[i], param.out[i], home.weights, begin, param.in[i]->dims()});
    }
    if (!grad.in[i]->initialized() || grad.in[i]->numel() == 0) continue;
    entry.grad = problem->GroupOf(entry).grads.Part(begin, 0).data;
    if (IsViewAt(*grad.in[i], *home.grads, begin)) continue;
    if (must_copy || !IsReadableInPlace(*grad.in[i], home)) {
      strays.push_back(
          {grad.in[i], adopt_grad ? grad.out[i] : nullptr, home.grads, begin, param.in[i]->dims()});
    } else {
      entry.grad = grad.in[i]->data();
    }
  }
  return strays;
}

lamb::Phase ParsePhase(const std::string& name, const DenseTensor* grad_norm) {
  if (name.empty()) return lamb::Phase::kWhole;
  if (name != "measure" && name != "update") {
    paddle_ext::Fail("phase must be '', 'measure' or 'update', got '", name, "'");
  }
  RequireBuffer("grad_norm", grad_norm, DataType::FLOAT32, 1);
  return name == "measure" ? lamb::Phase::kMeasure : lamb::Phase::kUpdate;
}

uint64_t HashAll(std::initializer_list<float> values) {
  uint64_t hash = 0;
  for (const float value : values) {
    uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof(bits));
    hash = lamb::Hash(hash, bits);
  }
  return hash;
}

// Parts hold different parameters, so there each one's rate and decay are compared by themselves.
void HashSettings(const std::vector<float>& decays, float default_decay, lamb::Problem* problem) {
  const lamb::Options& options = problem->options;
  uint64_t hash = HashAll({options.beta1, options.beta2, options.epsilon, options.max_grad_norm});
  for (lamb::Param& param : problem->params) {
    // Without the list, `param.decay` depends on the shard.
    param.settings_hash = HashAll({param.rate, decays.empty() ? default_decay : param.decay});
    if (!problem->partition.is_cut()) hash = lamb::Hash(hash, param.settings_hash);
  }
  problem->settings_hash = hash;
}

// Loss scaling skips a few steps in a row while it looks for its scale. This many is trouble.
void WarnIfStuck(lamb::Range skipped_in_a_row) {
  constexpr int64_t kFirstWarning = 20;
  for (int64_t count = kFirstWarning; count < skipped_in_a_row.end; count *= 2) {
    if (count < skipped_in_a_row.begin) continue;
    paddle_ext::Warn(
        paddle_ext::Concat("LAMB has skipped ", count,
                           " steps in a row because the gradients are not finite. "
                           "The model is not training: check the loss and its scale."));
  }
}

}  // namespace

template <typename T, typename Context>
void DistributedFusedLambPartKernel(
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
    const OptionalTensor& /*skipped_steps*/, float beta1, float beta2, float epsilon,
    float max_global_grad_norm, float weight_decay, bool clip_after_allreduce,
    const std::vector<int>& ring_ids, int acc_steps, bool use_master_param_norm,
    bool use_master_acc_grad, bool is_grad_scaled_by_nranks, int rank, int nranks,
    bool use_hierarchical_allreduce, const std::vector<float>& lr_ratios,
    const std::vector<float>& weight_decays, bool adopt_grad, int part_group_id,
    const std::vector<int>& model_params, const std::vector<int>& copies, const std::string& phase,
    DenseTensor* fp32_fused_param_out, DenseTensor* fp16_fused_param_out, DenseTensor* moment1_out,
    DenseTensor* moment2_out, DenseTensor* beta1_pow_out, DenseTensor* beta2_pow_out,
    std::vector<DenseTensor*> param_out, std::vector<DenseTensor*> grad_out, DenseTensor* found_inf,
    DenseTensor* step_out, DenseTensor* fp32_acc_fused_grad_out,
    DenseTensor* fp16_acc_fused_grad_out, DenseTensor* acc_step_out, DenseTensor* stop_update,
    DenseTensor* acc_has_grad_out, DenseTensor* grad_norm_out, DenseTensor* skipped_steps_out) {
  RequireDistinctParams(param);
  const auto device = paddle_ext::DeviceOf(dev_ctx);
  const LambGroups groups(device.get(), ring_ids, rank, nranks, use_hierarchical_allreduce,
                          part_group_id);
  const lamb::Layout layout = ReadLayout({fused_param_offsets, fp32_shard_fused_param_offsets,
                                          fp16_shard_fused_param_offsets, param_info, param_order},
                                         param, groups.shard(), groups.nshards());
  const auto count = static_cast<int64_t>(param.size());
  const DataType half = param[layout.order.back()]->dtype();
  const auto fp32_weights = WholeBuffer("fp32_fused_param", fp32_fused_param_out, DataType::FLOAT32,
                                        layout.offsets.back());
  const auto fp32_grads = WholeBuffer("fp32_fused_grad", fp32_fused_grad.get_ptr(),
                                      DataType::FLOAT32, layout.fp32.size);
  const auto half_weights =
      WholeBuffer("fp16_fused_param", fp16_fused_param_out, half, layout.half.size);
  const auto half_grads =
      WholeBuffer("fp16_fused_grad", fp16_fused_grad.get_ptr(), half, layout.half.size);
  RequireDistinct("moment1 and moment2", *moment1_out, *moment2_out);
  RequireDistinct("beta1_pow and beta2_pow", *beta1_pow_out, *beta2_pow_out);
  RequireBuffer("moment1", moment1_out, DataType::FLOAT32, layout.shard_size());
  if (beta1_pow_out->numel() != 1)
    RequireBuffer("beta1_pow", beta1_pow_out, DataType::FLOAT32, count);
  if (acc_steps > 1) {
    RequireBuffer("fp32_acc_fused_grad", fp32_acc_fused_grad_out, DataType::FLOAT32,
                  layout.fp32.size);
    RequireBuffer("fp16_acc_fused_grad", fp16_acc_fused_grad_out,
                  use_master_acc_grad ? DataType::FLOAT32 : half, layout.half.size);
    RequireBuffer("acc_step", acc_step_out, DataType::INT64, 1);
    RequireBuffer("acc_has_grad", acc_has_grad_out, DataType::BOOL, count);
  }
  const std::array<FlatTensors, 2> flat{
      {{fp32_weights.get_ptr(), fp32_grads.get_ptr(), fp32_acc_fused_grad_out},
       {half_weights.get_ptr(), half_grads.get_ptr(), fp16_acc_fused_grad_out}}};

  lamb::Problem problem;
  problem.options = {beta1,
                     beta2,
                     epsilon,
                     max_global_grad_norm,
                     clip_after_allreduce,
                     is_grad_scaled_by_nranks,
                     use_master_param_norm,
                     acc_steps,
                     ParsePhase(phase, grad_norm_out)};
  problem.nranks = nranks;
  problem.nshards = groups.nshards();
  problem.groups = GroupBuffersOf(layout, flat, moment1_out, moment2_out);
  problem.beta1_pow = beta1_pow_out->data<float>();
  problem.beta2_pow = beta2_pow_out->data<float>();
  problem.shared_beta_pow = beta1_pow_out->numel() != count;
  problem.step = step_out->data<int64_t>();
  problem.learning_rate = learning_rate.data<float>();
  problem.loss_scale = global_scale.data<float>();
  problem.found_inf = dev_ctx.template Alloc<bool>(found_inf);
  problem.stop_update = dev_ctx.template HostAlloc<bool>(stop_update);
  problem.calls = DataOf<int64_t>(acc_step_out);
  problem.accumulated_any = DataOf<bool>(acc_has_grad_out);
  problem.skip_update = skip_update ? skip_update->data<bool>() : nullptr;
  problem.grad_norm = DataOf<float>(grad_norm_out);
  problem.skipped_steps = DataOf<int64_t>(skipped_steps_out);
  problem.params = PlaceParams(layout, param, lr_ratios, weight_decays, weight_decay);
  groups.DescribePart(model_params, copies, &problem);
  if (!problem.alone()) HashSettings(weight_decays, weight_decay, &problem);

  const auto strays = LocateTensors(flat, {param, std::move(param_out)},
                                    {grad, std::move(grad_out)}, adopt_grad, &problem);
  const auto backend = device->MakeLambBackend(problem);
  // The first phase has copied them, and their places now hold the reduced gradients.
  if (problem.options.phase != lamb::Phase::kUpdate) Adopt(device.get(), strays);
  lamb::Step(problem, backend.get(), groups.topology());
  WarnIfStuck(device->NewlySkipped(problem));
}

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
  DistributedFusedLambPartKernel<T>(
      dev_ctx, param, grad, fp32_fused_param, fp32_fused_grad, fp16_fused_param, fp16_fused_grad,
      moment1, moment2, beta1_pow, beta2_pow, fused_param_offsets, fp32_shard_fused_param_offsets,
      fp16_shard_fused_param_offsets, param_info, param_order, learning_rate, global_scale, step,
      fp32_acc_fused_grad, fp16_acc_fused_grad, acc_step, acc_has_grad, skip_update, grad_norm,
      skipped_steps, beta1, beta2, epsilon, max_global_grad_norm, weight_decay,
      clip_after_allreduce, ring_ids, acc_steps, use_master_param_norm, use_master_acc_grad,
      is_grad_scaled_by_nranks, rank, nranks, use_hierarchical_allreduce, lr_ratios, weight_decays,
      adopt_grad, part_group_id, {}, copies, "", fp32_fused_param_out, fp16_fused_param_out,
      moment1_out, moment2_out, beta1_pow_out, beta2_pow_out, std::move(param_out),
      std::move(grad_out), found_inf, step_out, fp32_acc_fused_grad_out, fp16_acc_fused_grad_out,
      acc_step_out, stop_update, acc_has_grad_out, grad_norm_out, skipped_steps_out);
}

PADDLE_EXT_INSTANTIATE_BOTH(DistributedFusedLambPartKernel);
PADDLE_EXT_INSTANTIATE_BOTH(DistributedFusedLambKernel);

}  // namespace ext_ops
