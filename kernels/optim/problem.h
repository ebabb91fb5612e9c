// What one step of the optimizer works on, as every device sees it.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/base/inline.h"
#include "kernels/base/span.h"
#include "kernels/optim/agreement.h"
#include "kernels/optim/layout.h"
#include "kernels/optim/rules.h"

namespace paddle_ext::optim {

// A step over several states, which differ in their replicas, is cut in two where it needs the norm
// of all their gradients. One whose caller reduces the gradients is cut where it would reduce them.
enum class Phase : uint8_t {
  kWhole,
  kMeasure,  // ends with the norm of this state's reduced gradients in `grad_norm`
  kUpdate,   // goes on from there, with the norm that it finds in `grad_norm`
  kCollect,  // ends with this rank's gradients in the buffer that is to be reduced
  kReduced,  // goes on from there, with their mean in that buffer
  kSharded,  // a whole step from the mean, of which only this rank's shard exists
};

struct Options {
  float max_grad_norm = 0;    // of all gradients together; off when not positive
  float max_tensor_norm = 0;  // of each parameter's gradient, in place of that
  Bounds bounds;
  bool clip_after_reduce = true;
  bool grad_scaled_by_nranks = false;
  bool use_master_norm = true;
  int accumulation_steps = 1;
  Phase phase = Phase::kWhole;
  Rule rule = Rule::kLamb;
};

// The flat buffers of the fp32 or of the half parameters. Those of an empty group are empty.
struct GroupBuffers {
  Span weights;
  Span grads;
  Span accumulated;          // only when accumulating
  float* masters = nullptr;  // the weights themselves in the fp32 group
  Range shard;               // the part that this rank updates
  float* moment1 = nullptr;  // of the shard
  float* moment2 = nullptr;
  float* moment2_max = nullptr;  // only for AMSGrad, which divides by it in place of moment2
};

struct Param {
  int64_t index = 0;  // in the caller's list, which per-parameter state follows
  bool half = false;
  Range elements;  // in its group's buffers, without padding
  // Null when this rank has no gradient. It may lie outside `grads` unless that is to be reduced.
  const void* grad = nullptr;
  float rate = 1;  // multiplies the learning rate
  float decay = 0;
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float epsilon = 1e-6F;
  bool clipped = true;
  bool copy = false;  // of what another part of the model holds, and counts in the gradient's norm
  int model_index = 0;         // in a partitioned model, of the parameter that this is a piece of
  uint64_t settings_hash = 0;  // in a partitioned model, of the settings above
};

// Which part of a model some replicas hold; see Topology::parts.
struct Partition {
  int64_t part = 0;
  int64_t nparts = 1;
  int64_t model_size = 0;  // how many parameters the whole model has

  constexpr bool is_cut() const { return nparts > 1; }
};

// Where each number lies among those that Backend::MeasureGrads returns: the gradient's sum of
// squares, for each parameter of the model how many ranks have a gradient for it, with
// `per_tensor` each one's own sum of squares, and the marks.
struct MeasureLayout {
  Partition partition;
  int64_t nranks = 1;
  int64_t param_count = 0;
  bool per_tensor = false;

  constexpr int64_t model_size() const {
    return partition.is_cut() ? partition.model_size : param_count;
  }
  constexpr int64_t HasGrad(const Param& param) const {
    return 1 + (partition.is_cut() ? param.model_index : param.index);
  }
  constexpr int64_t Squares(const Param& param) const { return HasGrad(param) + model_size(); }
  constexpr int64_t first_mark() const { return 1 + model_size() * (per_tensor ? 2 : 1); }
  constexpr int64_t marked_params() const { return partition.is_cut() ? partition.model_size : 0; }
  constexpr int64_t size() const {
    return first_mark() + Marks::Size(partition.nparts, marked_params());
  }
  constexpr Marks MarksIn(double* measures) const {
    return {measures + first_mark(), nranks, partition.nparts};
  }
};

// What a step reads and writes, apart from the list of parameters: plain data, which a GPU kernel
// can take. Pointers are in the back end's memory, unless noted.
struct State {
  Options options;
  int64_t nranks = 1;
  int64_t nshards = 1;  // fewer than the ranks when each node holds all of the state
  Partition partition;
  uint64_t settings_hash = 0;  // of the host's settings that all ranks must have in common
  std::array<GroupBuffers, 2> groups;

  float* beta1_pow = nullptr;
  float* beta2_pow = nullptr;
  bool shared_beta_pow = true;  // one pair for all parameters, or a pair each
  int64_t* step = nullptr;
  const float* learning_rate = nullptr;
  const float* loss_scale = nullptr;
  bool* found_inf = nullptr;
  bool* stop_update = nullptr;  // on the host

  // Only when accumulating.
  int64_t* calls = nullptr;         // on the host
  bool* accumulated_any = nullptr;  // for each parameter

  // Optional.
  const bool* skip_update = nullptr;  // counts as a non-finite gradient
  float* grad_norm = nullptr;
  int64_t* skipped_steps = nullptr;  // in all, and in a row

  constexpr bool accumulating() const { return options.accumulation_steps > 1; }
  // Whether no other rank adds to the measures.
  constexpr bool alone() const { return nranks == 1 && !partition.is_cut(); }
  constexpr bool clips_before_reduce() const {
    return options.max_grad_norm > 0 && !options.clip_after_reduce;
  }
  constexpr bool clips_each_tensor() const { return options.max_tensor_norm > 0; }
  // The second phase is given the norm of the whole, but not each tensor's.
  constexpr bool measures_grads() const {
    return options.phase != Phase::kUpdate || clips_each_tensor();
  }
  // Multiplies a gradient's squares. One that the norm leaves out still shows an overflow, as a
  // NaN.
  constexpr double NormFactor(const Param& param) const {
    return param.copy || (options.max_grad_norm > 0 && !param.clipped) ? 0 : 1;
  }
  constexpr bool SkipRequested() const { return skip_update != nullptr && *skip_update; }

  constexpr const GroupBuffers& GroupOf(const Param& param) const {
    return groups[param.half ? 1 : 0];
  }
  // The buffer that is reduced over ranks.
  constexpr Span Reduced(const GroupBuffers& group) const {
    return accumulating() ? group.accumulated : group.grads;
  }
  constexpr bool HasLocalGrad(const Param& param) const {
    return accumulating() ? accumulated_any[param.index] : param.grad != nullptr;
  }
  // The gradient of this call.
  constexpr Span OwnGrad(const Param& param) const {
    return {const_cast<void*>(param.grad), param.elements.size(), GroupOf(param).grads.element};
  }
  // The gradient that the step uses.
  PADDLE_EXT_INLINE Span StepGrad(const Param& param) const {
    if (!accumulating() && param.grad != nullptr) return OwnGrad(param);
    return Reduced(GroupOf(param)).Part(param.elements.begin, param.elements.size());
  }
};

struct Problem : State {
  std::vector<Param> params;  // in layout order, the same on every replica

  MeasureLayout measure_layout() const {
    return {partition, nranks, static_cast<int64_t>(params.size()), clips_each_tensor()};
  }
  // Whether several ranks hold parts of the parameter, and so must add up its norms.
  bool IsSplit(const Param& param) const {
    // Even a copy: parts differ in layout, and only a common sum gives them the same bits. Copies
    // multiply both norms alike, which leaves their ratio.
    if (partition.is_cut()) return true;
    const int64_t shard_size = GroupOf(param).shard.size();
    return param.elements.begin / shard_size != (param.elements.end - 1) / shard_size;
  }
};

}  // namespace paddle_ext::optim
