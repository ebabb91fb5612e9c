#include "ops/optim/step.h"

#include <array>
#include <cstring>
#include <initializer_list>
#include <memory>

#include "kernels/cpu/optim/backend.h"
#include "kernels/gpu/optim/backend.h"
#include "ops/optim/flat_buffer.h"
#include "runtime/device/tensors.h"
#include "runtime/op/from_python.h"

namespace ext_ops {
namespace {

namespace optim = paddle_ext::optim;
using paddle_ext::SpanOf;
using phi::DataType;
using phi::DenseTensor;

template <typename T>
T* DataOf(DenseTensor* tensor) {
  return tensor != nullptr ? tensor->data<T>() : nullptr;
}

std::array<optim::GroupBuffers, 2> GroupBuffersOf(const optim::Layout& layout,
                                                  const std::array<FlatTensors, 2>& flat,
                                                  const StepTensors& tensors) {
  std::array<optim::GroupBuffers, 2> buffers;
  int64_t start = 0;
  int64_t moments = 0;
  const auto of_shard = [&](DenseTensor* moment) {
    return moment != nullptr ? moment->data<float>() + moments : nullptr;
  };
  for (size_t i = 0; i < buffers.size(); ++i) {
    const optim::Group& group = i == 0 ? layout.fp32 : layout.half;
    const optim::Range shard = group.shard.elements;
    buffers[i] = {SpanOf(flat[i].weights).Part(0, group.size),
                  SpanOf(flat[i].grads),
                  SpanOf(flat[i].accumulated),
                  static_cast<float*>(SpanOf(flat[0].weights).data) + start,
                  {shard.begin - start, shard.end - start},
                  of_shard(tensors.moments.first),
                  of_shard(tensors.moments.second),
                  of_shard(tensors.moments.second_max)};
    start += group.size;
    moments += shard.size();
  }
  return buffers;
}

// The back ends count from the start of a whole buffer, and from here on read only the shard.
void PlaceGradShards(optim::Problem* problem) {
  if (problem->accumulating() || problem->clips_before_reduce()) {
    paddle_ext::Fail("phase 'sharded' needs acc_steps = 1 and clip_after_allreduce = true");
  }
  for (optim::GroupBuffers& group : problem->groups) {
    group.grads = group.grads.Part(-group.shard.begin, group.weights.size);
  }
}

// Without their gradients.
std::vector<optim::Param> PlaceParams(const optim::Layout& layout,
                                      const std::vector<const DenseTensor*>& param,
                                      const ParamSettings& settings) {
  std::vector<optim::Param> params(param.size());
  for (const optim::Group* group : {&layout.fp32, &layout.half}) {
    for (int64_t position = group->positions.begin; position < group->positions.end; ++position) {
      optim::Param& entry = params[position];
      const int64_t i = entry.index = layout.order[position];
      const int64_t begin = layout.offsets[position] - layout.offsets[group->positions.begin];
      entry.half = group == &layout.half;
      entry.elements = {begin, begin + param[i]->numel()};
      entry.rate = settings.rate[i];
      entry.beta1 = settings.beta1[i];
      entry.beta2 = settings.beta2[i];
      entry.epsilon = settings.epsilon[i];
      entry.clipped = settings.clipped[i] != 0;
      // Right for the parameters that this rank holds, which are all that it updates.
      const bool is_marked = position < group->shard.positions.begin + group->local_decayed;
      if (is_marked || !settings.decay.each.empty()) entry.decay = settings.decay[i];
    }
  }
  return params;
}

void RequireDistinct(const char* names, const DenseTensor& first, const DenseTensor& second) {
  if (first.data() == second.data()) paddle_ext::Fail(names, " are the same tensor");
}

void RequireState(const StepTensors& tensors, const StepSettings& settings,
                  const optim::Layout& layout, DataType half) {
  const auto count = static_cast<int64_t>(layout.order.size());
  const auto& moments = tensors.moments;
  RequireDistinct("moment1 and moment2", *moments.first, *moments.second);
  RequireDistinct("beta1_pow and beta2_pow", *moments.beta1_pow, *moments.beta2_pow);
  RequireBuffer("moment1", moments.first, DataType::FLOAT32, layout.shard_size());
  if (moments.second_max != nullptr) {
    if (settings.options.rule == optim::Rule::kLamb) paddle_ext::Fail("LAMB has no moment2_max");
    RequireBuffer("moment2_max", moments.second_max, DataType::FLOAT32, layout.shard_size());
    RequireDistinct("moment1 and moment2_max", *moments.first, *moments.second_max);
    RequireDistinct("moment2 and moment2_max", *moments.second, *moments.second_max);
  }
  const bool betas_differ =
      !settings.params.beta1.each.empty() || !settings.params.beta2.each.empty();
  if (moments.beta1_pow->numel() != 1 || betas_differ) {
    RequireBuffer("beta1_pow", moments.beta1_pow, DataType::FLOAT32, count);
  }
  if (settings.options.accumulation_steps > 1) {
    RequireBuffer("fp32_acc_fused_grad", tensors.fp32.accumulated, DataType::FLOAT32,
                  layout.fp32.size);
    RequireBuffer("fp16_acc_fused_grad", tensors.half.accumulated,
                  settings.accumulate_in_fp32 ? DataType::FLOAT32 : half, layout.half.size);
    RequireBuffer("acc_step", tensors.accumulation.calls, DataType::INT64, 1);
    RequireBuffer("acc_has_grad", tensors.accumulation.has_grad, DataType::BOOL, count);
  }
  if (settings.options.phase != optim::Phase::kWhole) {
    RequireBuffer("grad_norm", tensors.results.grad_norm, DataType::FLOAT32, 1);
  }
}

void PointAtScalars(const phi::DeviceContext& dev_ctx, const StepTensors& tensors,
                    optim::State* state) {
  const auto& [learning_rate, loss_scale, skip_update] = tensors.controls;
  const auto count = static_cast<int64_t>(tensors.param.in.size());
  state->beta1_pow = tensors.moments.beta1_pow->data<float>();
  state->beta2_pow = tensors.moments.beta2_pow->data<float>();
  state->shared_beta_pow = tensors.moments.beta1_pow->numel() != count;
  state->learning_rate = learning_rate.data<float>();
  state->loss_scale = loss_scale.data<float>();
  state->skip_update = skip_update != nullptr ? skip_update->data<bool>() : nullptr;
  state->calls = DataOf<int64_t>(tensors.accumulation.calls);
  state->accumulated_any = DataOf<bool>(tensors.accumulation.has_grad);
  state->stop_update = dev_ctx.HostAlloc<bool>(tensors.accumulation.stop_update);
  state->step = tensors.results.step->data<int64_t>();
  state->found_inf = dev_ctx.Alloc<bool>(tensors.results.found_inf);
  state->grad_norm = DataOf<float>(tensors.results.grad_norm);
  state->skipped_steps = DataOf<int64_t>(tensors.results.skipped_steps);
}

bool IsReadableInPlace(const DenseTensor& grad, const FlatTensors& flat) {
  return grad.meta().is_contiguous() && !Overlaps(grad, *flat.grads) &&
         !Overlaps(grad, *flat.weights);
}

// Points the problem at each gradient, and returns the tensors that must move into the flat
// buffers. Loading weights, clearing gradients and the like can end a view, so every step looks.
std::vector<Member> LocateTensors(const std::array<FlatTensors, 2>& flat, const InPlaceList& param,
                                  const InPlaceList& grad, bool adopt_grad,
                                  optim::Problem* problem) {
  std::vector<Member> strays;
  const bool must_copy =
      adopt_grad || (problem->nranks > 1 && problem->options.accumulation_steps == 1);
  for (optim::Param& entry : problem->params) {
    const int64_t i = entry.index;
    const int64_t begin = entry.elements.begin;
    const FlatTensors& home = flat[entry.half ? 1 : 0];
    if (!IsViewAt(*param.in[i], *home.weights, begin)) {
      strays.push_back({param.in[i], param.out[i], home.weights, begin, param.in[i]->dims()});
    }
    if (!grad.in[i]->initialized() || grad.in[i]->numel() == 0) continue;
    entry.grad = problem->GroupOf(entry).grads.Part(begin, 0).data;
    if (problem->options.phase == optim::Phase::kSharded) continue;
    if (IsViewAt(*grad.in[i], *home.grads, begin)) continue;
    const bool fits = grad.in[i]->dtype() == home.grads->dtype();
    if (!fits && grad.in[i]->dtype() == DataType::FLOAT32) {
      paddle_ext::Fail<paddle_ext::TypeError>(
          "grad[", i, "] is float32, but param[", i, "] is half, and so is fp16_fused_grad. ",
          "To keep float32 gradients, use paddle.amp.decorate with master_grad=True");
    }
    if (must_copy || !fits || !IsReadableInPlace(*grad.in[i], home)) {
      DenseTensor* view = adopt_grad && fits ? grad.out[i] : nullptr;
      strays.push_back({grad.in[i], view, home.grads, begin, param.in[i]->dims()});
    } else {
      entry.grad = grad.in[i]->data();
    }
  }
  return strays;
}

uint64_t HashAll(std::initializer_list<float> values) {
  uint64_t hash = 0;
  for (const float value : values) {
    uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof(bits));
    hash = optim::Hash(hash, bits);
  }
  return hash;
}

// Parts hold different parameters, so there each one's settings are compared by themselves.
void HashSettings(const ParamSettings& settings, optim::Problem* problem) {
  const optim::Options& options = problem->options;
  uint64_t hash = HashAll({options.max_grad_norm, options.max_tensor_norm, options.bounds.low,
                           options.bounds.high, static_cast<float>(options.rule)});
  for (optim::Param& param : problem->params) {
    // Without a list of decays, `param.decay` depends on the shard.
    param.settings_hash = HashAll({param.rate, settings.decay[param.index], param.beta1,
                                   param.beta2, param.epsilon, param.clipped ? 1.0F : 0.0F});
    if (!problem->partition.is_cut()) hash = optim::Hash(hash, param.settings_hash);
  }
  problem->settings_hash = hash;
}

// Loss scaling skips a few steps in a row while it looks for its scale. This many is trouble.
void WarnIfStuck(optim::Rule rule, optim::Range skipped_in_a_row) {
  constexpr int64_t kFirstWarning = 20;
  for (int64_t count = kFirstWarning; count < skipped_in_a_row.end; count *= 2) {
    if (count < skipped_in_a_row.begin) continue;
    paddle_ext::Warn(paddle_ext::Concat(
        VisitRule(rule, [](auto known) { return known.kName; }), " has skipped ", count,
        " steps in a row because the gradients are not finite. "
        "The model is not training: check the loss and its scale."));
  }
}

}  // namespace

optim::Phase ParsePhase(const std::string& name) {
  if (name.empty()) return optim::Phase::kWhole;
  if (name == "measure") return optim::Phase::kMeasure;
  if (name == "update") return optim::Phase::kUpdate;
  if (name == "collect") return optim::Phase::kCollect;
  if (name == "reduced") return optim::Phase::kReduced;
  if (name == "sharded") return optim::Phase::kSharded;
  paddle_ext::Fail(
      "phase must be '', 'measure', 'update', 'collect', 'reduced' or 'sharded', got '", name, "'");
}

template <typename Context>
void RunStep(const Context& dev_ctx, const StepTensors& tensors, const StepSettings& settings) {
  const std::vector<const DenseTensor*>& param = tensors.param.in;
  RequireDistinctParams(param);
  const auto device = paddle_ext::DeviceOf(dev_ctx);
  const StepGroups groups(device.get(), settings.ranks);
  const optim::Layout layout = ReadLayout(tensors.layout, param, groups.shard(), groups.nshards());
  const DataType half = param[layout.order.back()]->dtype();
  const auto fp32_weights = WholeBuffer("fp32_fused_param", tensors.fp32.weights, DataType::FLOAT32,
                                        layout.offsets.back());
  const optim::Phase phase = settings.options.phase;
  const int64_t grad_shards = phase == optim::Phase::kSharded ? groups.nshards() : 1;
  const auto fp32_grads = WholeBuffer("fp32_fused_grad", tensors.fp32.grads, DataType::FLOAT32,
                                      layout.fp32.size / grad_shards);
  const auto half_weights =
      WholeBuffer("fp16_fused_param", tensors.half.weights, half, layout.half.size);
  const bool master_grad =
      tensors.half.grads != nullptr && tensors.half.grads->dtype() == DataType::FLOAT32;
  const DataType grad_dtype = master_grad ? DataType::FLOAT32 : half;
  const auto half_grads = WholeBuffer("fp16_fused_grad", tensors.half.grads, grad_dtype,
                                      layout.half.size / grad_shards);
  RequireState(tensors, settings, layout, grad_dtype);
  const std::array<FlatTensors, 2> flat{
      {{fp32_weights.get_ptr(), fp32_grads.get_ptr(), tensors.fp32.accumulated},
       {half_weights.get_ptr(), half_grads.get_ptr(), tensors.half.accumulated}}};

  optim::Problem problem;
  problem.options = settings.options;
  problem.nranks = settings.ranks.nranks;
  problem.nshards = groups.nshards();
  problem.groups = GroupBuffersOf(layout, flat, tensors);
  if (phase == optim::Phase::kSharded) PlaceGradShards(&problem);
  PointAtScalars(dev_ctx, tensors, &problem);
  problem.params = PlaceParams(layout, param, settings.params);
  groups.DescribePart(settings.ranks, &problem);
  if (!problem.alone()) HashSettings(settings.params, &problem);

  const auto strays =
      LocateTensors(flat, tensors.param, tensors.grad, settings.adopt_grad, &problem);
  std::unique_ptr<optim::Backend> backend;
  if constexpr (paddle_ext::kIsGpu<Context>) {
    namespace gpu = paddle_ext::gpu;
    backend =
        gpu::MakeBackend(problem, device->scratch(), gpu::StatusOf(problem.step), device->stream());
  } else {
    backend = paddle_ext::cpu::MakeBackend(problem);
  }
  // The first phase has copied them, and their places now hold the reduced gradients.
  if (phase != optim::Phase::kUpdate && phase != optim::Phase::kReduced) {
    Adopt(device.get(), strays);
  }
  optim::Step(problem, backend.get(), groups.topology());
  WarnIfStuck(problem.options.rule, backend->NewlySkipped());
}

template void RunStep(const phi::CPUContext&, const StepTensors&, const StepSettings&);
#ifdef PADDLE_EXT_WITH_GPU
template void RunStep(const phi::GPUContext&, const StepTensors&, const StepSettings&);
#endif

}  // namespace ext_ops
