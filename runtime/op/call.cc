#include "runtime/op/call.h"

#include <algorithm>
#include <utility>

#include "kernels/base/errors.h"
#include "paddle/phi/core/infermeta_utils.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/tensor_utils.h"
#include "runtime/device/places.h"
#include "runtime/device/tensors.h"
#include "runtime/op/guard.h"
#include "runtime/op/kernel_checks.h"
#include "runtime/op/memory_watch.h"
#include "runtime/op/meta.h"
#include "runtime/op/sizes.h"

namespace paddle_ext {
namespace {

// `describe` says what has the dtype, and is called only on failure.
template <typename Describe>
const KernelDef& KernelFor(const OpDef& op, phi::DataType dtype, bool on_gpu,
                           const Describe& describe) {
  const std::vector<KernelDef>& kernels = on_gpu ? op.gpu_kernels : op.kernels;
  for (const KernelDef& kernel : kernels) {
    if (kernel.dtype == dtype) return kernel;
  }
  std::string supported;
  for (const KernelDef& kernel : kernels) {
    supported += (supported.empty() ? "" : ", ") + meta::Show(kernel.dtype);
  }
  Fail<TypeError>(describe(), " ", meta::Show(dtype), ", which is not supported; use ", supported);
}

const KernelDef& KernelForInput(const OpDef& op, int input, phi::DataType dtype, bool on_gpu) {
  const SlotDef& slot = op.inputs[input];
  if (dtype == phi::DataType::UNDEFINED) Fail(slot.Label(0), " has no data");
  return KernelFor(op, dtype, on_gpu, [&] { return slot.Label(0) + " has dtype"; });
}

phi::DataType ComplexOf(phi::DataType dtype) {
  if (dtype == phi::DataType::FLOAT32) return phi::DataType::COMPLEX64;
  return dtype == phi::DataType::FLOAT64 ? phi::DataType::COMPLEX128 : dtype;
}

void RequireInputs(const OpDef& op, const phi::InferMetaContext& context) {
  for (size_t slot = 0; slot < op.inputs.size(); ++slot) {
    const auto [begin, end] = context.InputRangeAt(slot);
    if (!op.inputs[slot].Is(kOptional) && (begin == end || !context.InputAt(begin))) {
      Fail(op.inputs[slot].name, op.inputs[slot].Is(kList) ? " is empty" : " is missing");
    }
  }
}

// phi marks an absent slot with one null item.
template <typename List>
List Pack(const std::vector<phi::DenseTensor*>& tensors) {
  List list(tensors.begin(), tensors.end());
  if (list.empty()) list.emplace_back(static_cast<phi::DenseTensor*>(nullptr));
  return list;
}

void RunOnItsDevice([[maybe_unused]] const OpDef& op, const KernelDef& kernel,
                    phi::KernelContext* context) {
#ifdef PADDLE_EXT_WITH_GPU
  if (context->GetDeviceContext<phi::DeviceContext>().GetPlace() != phi::CPUPlace()) {
    RunWithHostInputs(op, kernel, context);
    return;
  }
#endif
  kernel.run(context);
}

}  // namespace

phi::DenseTensor* Call::NewTensor(const phi::DenseTensorMeta& meta) {
  const std::shared_ptr<phi::Allocation> no_data;
  return owned_.emplace_back(std::make_unique<phi::DenseTensor>(no_data, meta)).get();
}

void Call::AddOutputs(const std::vector<bool>& wanted) {
  outputs.reserve(op.outputs.size());
  for (const SlotDef& slot : op.outputs) {
    if (slot.Is(kIfWanted) && !wanted.empty() && !wanted[outputs.size()]) {
      outputs.emplace_back();
      continue;
    }
    if (slot.Is(kInPlace)) {
      outputs.push_back(inputs[slot.source]);
      continue;
    }
    size_t count = 1;
    if (slot.Is(kList)) {
      count = slot.size != nullptr ? Sizes(*this, slot).Compute() : inputs[slot.source].size();
    }
    auto& tensors = outputs.emplace_back(count);
    std::generate(tensors.begin(), tensors.end(), [&] { return NewTensor(); });
  }
}

std::optional<phi::Place> Call::RequestedPlace() const {
  if (op.place_attribute < 0) return std::nullopt;
  const AttrDef& def = op.attributes[op.place_attribute];
  const auto place = paddle::get<phi::Place>(Decode(def, attributes[op.place_attribute]));
  if (place.GetType() == phi::AllocationType::UNDEFINED) return std::nullopt;
  if (place == phi::CPUPlace()) return place;
#ifdef PADDLE_EXT_WITH_GPU
  if (!op.gpu_kernels.empty()) return GpuPlace(place.GetDeviceId());
#endif
  Fail(def.name, " is a GPU, but the op has a kernel only for the CPU");
}

const KernelDef& Call::ChooseKernel(const Slots<phi::DenseTensor*>& metas, bool on_gpu) const {
  if (op.dtype_sources.empty()) {
    return KernelForInput(op, op.dtype_input, metas[op.dtype_input][0]->dtype(), on_gpu);
  }
  for (const DtypeSource& source : op.dtype_sources) {
    if (source.kind == DtypeSource::kConstant) {
      return KernelFor(op, source.constant, on_gpu, [] { return "the kernel's dtype is"; });
    }
    if (source.kind == DtypeSource::kAttribute) {
      const AttrDef& def = op.attributes[source.index];
      const auto dtype = paddle::get<phi::DataType>(Decode(def, attributes[source.index]));
      if (dtype == phi::DataType::UNDEFINED && &source != &op.dtype_sources.back()) continue;
      return KernelFor(op, dtype, on_gpu, [&] { return Concat(def.name, " is"); });
    }
    if (metas[source.index].empty()) continue;
    const phi::DataType dtype = metas[source.index][0]->dtype();
    const bool is_complex = source.kind == DtypeSource::kComplexOf;
    return KernelForInput(op, source.index, is_complex ? ComplexOf(dtype) : dtype, on_gpu);
  }
  Fail(op.inputs[op.dtype_sources.back().index].name, " is missing, but picks the kernel");
}

// The out-of-place op's InferMeta would change an input that it still has to read.
// NOLINTNEXTLINE(misc-no-recursion): the out-of-place op does not come back here
void Call::InferInPlaceForm(const Slots<phi::DenseTensor*>& metas, bool is_runtime) {
  Call plain(*op.out_of_place);
  plain.inputs = metas;
  plain.attributes = attributes;
  plain.AddOutputs();
  plain.InferMetaOf(metas, is_runtime);
  for (size_t slot = 0; slot < outputs.size(); ++slot) {
    const SlotDef& def = op.outputs[slot];
    if (plain.outputs[slot].empty() && !def.Is(kInPlace)) outputs[slot].clear();
    for (size_t i = 0; i < std::min(outputs[slot].size(), plain.outputs[slot].size()); ++i) {
      const phi::DenseTensor& result = *plain.outputs[slot][i];
      const phi::DenseTensor& like = def.Is(kInPlace) ? *metas[def.source].at(i) : result;
      if (like.dtype() != result.dtype() || !meta::MayEqual(like.dims(), result.dims())) {
        Fail("the result is ", meta::Show(result.dtype()), meta::Show(result.dims()),
             ", so it cannot overwrite ", op.inputs[def.source].name, ", which is ",
             meta::Show(like.dtype()), meta::Show(like.dims()), "; use ", plain.op.name);
      }
      phi::MetaTensor output(outputs[slot][i]);
      meta::SetLike(&output, phi::MetaTensor(like));
    }
  }
}

void Call::FillView(size_t slot, const phi::DeviceContext& device) {
  const SlotDef& def = op.outputs[slot];
  if (outputs[slot].empty() || inputs[def.source].empty()) return;
  const phi::DenseTensor& source = *inputs[def.source][0];
  phi::DenseTensor* view = outputs[slot][0];
  if (!source.IsInitialized()) return;
  phi::DenseTensorMeta shaped(view->dtype(), view->dims());
  if (BytesOf(*view) != BytesOf(source)) {
    Fail(def.name, " is ", meta::Show(view->dtype()), meta::Show(view->dims()),
         ", so it cannot be a view of ", op.inputs[def.source].name, ", which is ",
         meta::Show(source.dtype()), meta::Show(source.dims()));
  }
  if (!copies_views) {
    *view = source;  // with its version counter
  } else if (view->Holder() != source.Holder()) {
    phi::Copy(device, source, source.place(), /*blocking=*/false, view);
  }
  shaped.offset = view->offset();
  view->set_meta(shaped);  // not the overload for a temporary, which wants a new tensor
}

// NOLINTNEXTLINE(misc-no-recursion): once, for an in-place form
void Call::InferMetaOf(const Slots<phi::DenseTensor*>& metas, bool is_runtime) {
  if (op.out_of_place != nullptr) {
    InferInPlaceForm(metas, is_runtime);
    return;
  }
  phi::InferMetaContext context(phi::MetaConfig(is_runtime, false));
  for (const auto& tensors : metas) {
    context.EmplaceBackInputs(
        Pack<paddle::small_vector<phi::MetaTensor, phi::kInputSmallVectorSize>>(tensors));
  }
  for (size_t i = 0; i < attributes.size(); ++i) {
    phi::Attribute value = Decode(op.attributes[i], attributes[i]);
    if (op.attributes[i].form != AttrForm::kPlace) context.EmplaceBackAttr(std::move(value));
  }
  for (const auto& tensors : outputs) {
    context.EmplaceBackOutputs(
        Pack<paddle::small_vector<phi::MetaTensor, phi::kOutputSmallVectorSize>>(tensors));
  }
  RequireInputs(op, context);
  RequestedPlace();
  ChooseKernel(metas, /*on_gpu=*/false);
  op.infer_meta(&context);

  for (size_t slot = 0; slot < outputs.size(); ++slot) {
    const SlotDef& def = op.outputs[slot];
    auto& tensors = outputs[slot];
    if (def.Is(kInPlace) || tensors.empty() || tensors[0]->dtype() != phi::DataType::UNDEFINED) {
      continue;
    }
    if (!def.Is(kOptional) && !meta::FollowingSymbols::Now()) {
      Fail("InferMeta gave the output ", def.name, " no dtype");
    }
    tensors.clear();
  }
}

void Call::Run(phi::DeviceContext* device) {
  // An unallocated tensor's shape and dtype are leftovers or defaults, so InferMeta sees none.
  Slots<phi::DenseTensor*> metas;  // copied only where needed, as every call pays for it
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    if (!op.inputs[slot].Is(kSkipTransform)) continue;
    if (metas.empty()) metas = inputs;
    for (phi::DenseTensor*& tensor : metas[slot]) {
      if (!tensor->IsInitialized() && tensor->dtype() != phi::DataType::UNDEFINED)
        tensor = NewTensor();
    }
  }
  InferMetaOf(metas.empty() ? inputs : metas, /*is_runtime=*/true);
  const bool on_gpu = IsGpu(device->GetPlace()) && !op.gpu_kernels.empty();
  const KernelDef& kernel = ChooseKernel(inputs, on_gpu);
  for (size_t slot = 0; slot < outputs.size(); ++slot) {
    if (op.outputs[slot].Is(kView)) FillView(slot, *device);
  }

  phi::KernelContext context(device);
  for (const auto& tensors : inputs) {
    context.EmplaceBackInputs(Pack<paddle::small_vector<const phi::TensorBase*>>(tensors));
  }
  for (size_t i = 0; i < attributes.size(); ++i) {
    context.EmplaceBackAttr(Decode(op.attributes[i], attributes[i]));
  }
  for (const auto& tensors : outputs) {
    context.EmplaceBackOutputs(Pack<paddle::small_vector<phi::TensorBase*>>(tensors));
  }
  RunKernel(op, kernel, &context);
}

bool IsDirect(const OpDef& op) {
  const auto is_view = [](const SlotDef& slot) { return slot.Is(kView); };
  const auto is_plain = [](const AttrDef& def) { return def.form == AttrForm::kPlain; };
  return op.dtype_sources.empty() && op.out_of_place == nullptr &&
         std::none_of(op.outputs.begin(), op.outputs.end(), is_view) &&
         std::all_of(op.attributes.begin(), op.attributes.end(), is_plain);
}

void RunKernel(const OpDef& op, const KernelDef& kernel, phi::KernelContext* context) {
  const KernelChecks checks(op, context);
  const auto run = [&] {
    try {
      RunOnItsDevice(op, kernel, context);
    } catch (const PaddleError& error) {
      checks.Explain(error.what());
      throw;
    }
    checks.RequireOutputs();
  };
  if (IsMemoryWatched()) {
    RunWatched(op, kernel, context, run);
  } else {
    run();
  }
}

void RunInferMeta(const OpDef& called, phi::InferMetaContext* context) {
  // PIR may rename an op to its in-place form to save memory, and then keeps the op's own kernel.
  const OpDef& op = called.out_of_place != nullptr ? *called.out_of_place : called;
  if (!IsDirect(op)) return;
  RequireInputs(op, *context);
  const phi::MetaTensor& input = context->InputAt(context->InputRangeAt(op.dtype_input).first);
  KernelForInput(op, op.dtype_input, input.dtype(), /*on_gpu=*/false);
  op.infer_meta(context);
}

void RequirePlace(const SlotDef& slot, size_t index, const phi::DenseTensor& tensor,
                  const phi::Place& place) {
  if (!tensor.IsInitialized() || slot.Is(kNoNeedBuffer)) return;
  const phi::Place& found = tensor.Holder()->place();
  if (found == place || (slot.Is(kOnHost) && found == phi::CPUPlace()) ||
      (tensor.numel() == 0 && tensor.offset() == 0))
    return;
  if (!tensor.initialized()) Fail(slot.Label(index), " has no data; initialise it first");
  Fail(slot.Label(index), " is on ", found, ", but the kernel needs it on ", place);
}

}  // namespace paddle_ext
