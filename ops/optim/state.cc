#include "ops/optim/state.h"

#include <algorithm>

#include "runtime/op/meta.h"

namespace ext_ops {
namespace {

namespace optim = paddle_ext::optim;
namespace meta = paddle_ext::meta;
using paddle_ext::Fail;
using phi::DenseTensor;

constexpr const char* kHint = ". Pass the state that the init op made for these parameters";

std::vector<int64_t> ReadIndices(const char* name, const DenseTensor& tensor) {
  if (tensor.dtype() == phi::DataType::INT64) {
    return {tensor.data<int64_t>(), tensor.data<int64_t>() + tensor.numel()};
  }
  if (tensor.dtype() != phi::DataType::INT32) {
    Fail<paddle_ext::TypeError>(name, " has dtype ", meta::Show(tensor.dtype()), kHint);
  }
  return {tensor.data<int32_t>(), tensor.data<int32_t>() + tensor.numel()};
}

void CheckPlaces(const optim::Layout& layout, const std::vector<const DenseTensor*>& param) {
  if (layout.offsets.size() != param.size() + 1 || layout.offsets[0] != 0) {
    Fail("fused_param_offsets does not lay out ", param.size(), " parameters", kHint);
  }
  std::vector<bool> seen(param.size());
  for (size_t position = 0; position < param.size(); ++position) {
    const int64_t i = layout.order[position];
    if (i < 0 || i >= meta::Len(param) || seen[i]) {
      Fail("param_order is not a permutation: param_order[", position, "] = ", i, kHint);
    }
    seen[i] = true;
    const int64_t room = layout.offsets[position + 1] - layout.offsets[position];
    if (param[i]->numel() > room) {
      Fail("param[", i, "] has shape ", meta::Show(param[i]->dims()),
           ", but fused_param_offsets leaves it ", room, " elements", kHint);
    }
  }
}

}  // namespace

optim::Layout ReadLayout(const LayoutTensors& tensors, const std::vector<const DenseTensor*>& param,
                         int rank, int nranks) {
  optim::Layout layout;
  layout.order = ReadIndices("param_order", tensors.param_order);
  layout.offsets = ReadIndices("fused_param_offsets", tensors.fused_param_offsets);
  CheckPlaces(layout, param);

  const std::vector<int64_t> info = ReadIndices("param_info", tensors.param_info);
  const int64_t fp32_count = std::clamp<int64_t>(info[optim::kGroupCount], 0, meta::Len(param));
  layout.fp32.positions = {0, fp32_count};
  layout.half.positions = {fp32_count, meta::Len(param)};
  layout.fp32.local_decayed = info[optim::kLocalDecayed];
  layout.half.local_decayed = info[optim::kInfoFields + optim::kLocalDecayed];
  for (int64_t position = 0; position < meta::Len(param); ++position) {
    const int64_t i = layout.order[position];
    if ((param[i]->dtype() == phi::DataType::FLOAT32) != (position < fp32_count)) {
      Fail<paddle_ext::TypeError>("param[", i, "] has become ", meta::Show(param[i]->dtype()),
                                  kHint);
    }
  }
  bool fits = true;
  for (optim::Group* group : {&layout.fp32, &layout.half}) {
    group->size = layout.offsets[group->positions.end] - layout.offsets[group->positions.begin];
    group->shard = optim::PlanShard(layout.offsets, group->positions, rank, nranks);
    const DenseTensor& offsets = group == &layout.fp32 ? tensors.fp32_shard_fused_param_offsets
                                                       : tensors.fp16_shard_fused_param_offsets;
    fits = fits && group->size % nranks == 0 &&
           group->shard.offsets == ReadIndices("shard_fused_param_offsets", offsets);
  }
  if (!fits || !std::equal(info.begin(), info.end(), layout.ParamInfo().begin())) {
    Fail("the state was not made for rank = ", rank, " of nranks = ", nranks, kHint);
  }
  return layout;
}

void RequireBuffer(const char* name, const DenseTensor* tensor, phi::DataType dtype, int64_t size) {
  if (tensor == nullptr || !tensor->initialized()) {
    if (size > 0) Fail(name, " is missing; it needs ", size, " elements of ", meta::Show(dtype));
  } else if (tensor->numel() != size) {
    Fail(name, " has ", tensor->numel(), " elements, but the layout needs ", size, kHint);
  } else if (tensor->dtype() != dtype) {
    Fail<paddle_ext::TypeError>(name, " has dtype ", meta::Show(tensor->dtype()), ", but must be ",
                                meta::Show(dtype));
  }
}

paddle::optional<DenseTensor> WholeBuffer(const char* name, const DenseTensor* tensor,
                                          phi::DataType dtype, int64_t size) {
  paddle::optional<DenseTensor> whole;
  if (tensor != nullptr) {
    whole = *tensor;
    const auto before = static_cast<int64_t>(tensor->offset() / phi::SizeOf(tensor->dtype()));
    if (tensor->initialized() && before + tensor->numel() == size) {
      whole->set_offset(0);
      whole->Resize({size});
    }
  }
  RequireBuffer(name, whole.get_ptr(), dtype, size);
  return whole;
}

}  // namespace ext_ops
