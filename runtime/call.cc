#include "runtime/call.h"

#include <algorithm>
#include <utility>

#include "kernels/errors.h"
#include "paddle/phi/core/compat/convert_utils.h"
#include "paddle/phi/core/infermeta_utils.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"
#include "runtime/gpu/host_inputs.h"
#include "runtime/guard.h"
#include "runtime/meta.h"
#include "runtime/places.h"
#include "runtime/tensors.h"

namespace paddle_ext {
namespace {

const KernelDef& KernelFor(const OpDef& op, phi::DataType dtype, bool on_gpu = false) {
  if (dtype == phi::DataType::UNDEFINED) Fail(op.inputs[op.dtype_input].Label(0), " has no data");
  std::string supported;
  for (const KernelDef& kernel : on_gpu ? op.gpu_kernels : op.kernels) {
    if (kernel.dtype == dtype) return kernel;
    supported += (supported.empty() ? "" : ", ") + meta::Show(kernel.dtype);
  }
  Fail<TypeError>(op.inputs[op.dtype_input].Label(0), " has dtype ", meta::Show(dtype),
                  ", which is not supported; use ", supported);
}

void RunKernel([[maybe_unused]] const OpDef& op, const KernelDef& kernel,
               phi::KernelContext* context) {
#ifdef PADDLE_EXT_WITH_GPU
  if (context->GetDeviceContext<phi::DeviceContext>().GetPlace() != phi::CPUPlace()) {
    RunWithHostInputs(op, kernel, context);
    return;
  }
#endif
  kernel.run(context);
}

// phi marks an absent slot with one null item.
template <typename List>
List Pack(const std::vector<phi::DenseTensor*>& tensors) {
  List list(tensors.begin(), tensors.end());
  if (list.empty()) list.emplace_back(static_cast<phi::DenseTensor*>(nullptr));
  return list;
}

std::vector<const phi::TensorBase*> InputsOf(phi::KernelContext* context, size_t slot) {
  const auto [begin, end] = context->InputRangeAt(slot);
  return context->InputsBetween<phi::TensorBase>(begin, end);
}

std::vector<phi::TensorBase*> OutputsOf(phi::KernelContext* context, size_t slot) {
  const auto [begin, end] = context->OutputRangeAt(slot);
  return context->MutableOutputBetween<phi::TensorBase>(begin, end);
}

// The executors hand over whatever a variable holds, and phi casts it to a dense tensor unchecked.
// Nor do they move every input to the kernel's device.
void RequireUsableInputs(const OpDef& op, phi::KernelContext* context) {
  const phi::Place& place = context->GetDeviceContext<phi::DeviceContext>().GetPlace();
  for (size_t slot = 0; slot < op.inputs.size(); ++slot) {
    const auto tensors = InputsOf(context, slot);
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i] == nullptr) continue;
      if (!phi::DenseTensor::classof(tensors[i])) {
        Fail<TypeError>(op.inputs[slot].Label(i), " is a ", tensors[i]->type_info().name(),
                        ", but only dense tensors are supported");
      }
      RequirePlace(op.inputs[slot], i, *static_cast<const phi::DenseTensor*>(tensors[i]), place);
    }
  }
}

// The inverse of Pack.
template <typename Tensor>
std::vector<phi::DenseTensor*> Unpack(const std::vector<Tensor*>& list) {
  std::vector<phi::DenseTensor*> tensors;
  for (const Tensor* tensor : list) {
    if (tensor != nullptr) tensors.push_back(Mutable(static_cast<const phi::DenseTensor*>(tensor)));
  }
  if (!tensors.empty() && tensors.size() != list.size()) Fail("a list of tensors has a gap");
  return tensors;
}

// The old IR runs no InferMeta for an op of ours and asks for a kernel of any dtype.
void InferAndDispatch(const OpDef& op, phi::KernelContext* context) {
  Call call(op);
  for (size_t slot = 0; slot < op.inputs.size(); ++slot) {
    call.inputs.push_back(Unpack(InputsOf(context, slot)));
  }
  for (size_t i = 0; i < op.attributes.size(); ++i) call.attributes.push_back(context->AttrAt(i));
  for (size_t slot = 0; slot < op.outputs.size(); ++slot) {
    call.outputs.push_back(Unpack(OutputsOf(context, slot)));
  }
  call.Run(const_cast<phi::DeviceContext*>(&context->GetDeviceContext<phi::DeviceContext>()));
}

template <typename Run>
void Register(const OpDef& op, phi::Backend backend, phi::DataType dtype, const KernelDef& like,
              Run run) {
  const phi::KernelKey key(backend, phi::DataLayout::ALL_LAYOUT, dtype);
  const auto guarded = [&op, run](phi::KernelContext* context) {
    Guarded(op, [&] {
      RequireUsableInputs(op, context);
      run(context);
    });
  };
  // The second argument only has to be non-null: it marks a kernel that takes a KernelContext.
  phi::Kernel kernel(guarded, reinterpret_cast<void*>(like.run));
  like.describe_arguments(key, kernel.mutable_args_def());
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (op.inputs[i].Is(kOnHost)) kernel.InputAt(i).SetBackend(phi::Backend::ALL_BACKEND);
  }
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    if (op.outputs[i].Is(kOnHost) && !op.outputs[i].Is(kInPlace)) {
      kernel.OutputAt(i).SetBackend(phi::Backend::CPU);
    }
  }
  phi::KernelFactory::Instance().kernels()[op.type][key] = std::move(kernel);
}

void RegisterAll(const OpDef& op, phi::Backend backend, const std::vector<KernelDef>& kernels) {
  if (kernels.empty()) return;
  for (const KernelDef& kernel : kernels) {
    Register(op, backend, kernel.dtype, kernel,
             [&op, &kernel](phi::KernelContext* context) { RunKernel(op, kernel, context); });
  }
  Register(op, backend, phi::DataType::ALL_DTYPE, kernels.front(),
           [&op](phi::KernelContext* context) { InferAndDispatch(op, context); });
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
    auto& tensors = outputs.emplace_back(slot.Is(kList) ? inputs[slot.source].size() : 1);
    std::generate(tensors.begin(), tensors.end(), [&] { return NewTensor(); });
  }
}

void Call::InferMetaOf(const Slots<phi::DenseTensor*>& metas) {
  phi::InferMetaContext context;
  for (const auto& tensors : metas) {
    context.EmplaceBackInputs(
        Pack<paddle::small_vector<phi::MetaTensor, phi::kInputSmallVectorSize>>(tensors));
  }
  for (const phi::Attribute& attribute : attributes) context.EmplaceBackAttr(attribute);
  for (const auto& tensors : outputs) {
    context.EmplaceBackOutputs(
        Pack<paddle::small_vector<phi::MetaTensor, phi::kOutputSmallVectorSize>>(tensors));
  }
  RunInferMeta(op, &context);

  for (size_t slot = 0; slot < outputs.size(); ++slot) {
    const SlotDef& def = op.outputs[slot];
    auto& tensors = outputs[slot];
    if (def.Is(kInPlace) || tensors.empty() || tensors[0]->dtype() != phi::DataType::UNDEFINED) {
      continue;
    }
    if (!def.Is(kOptional)) Fail("InferMeta gave the output ", def.name, " no dtype");
    tensors.clear();
  }
}

void Call::Run(phi::DeviceContext* device) {
  // An unallocated tensor's shape and dtype are leftovers or defaults, so InferMeta sees none.
  Slots<phi::DenseTensor*> metas = inputs;
  for (size_t slot = 0; slot < metas.size(); ++slot) {
    if (!op.inputs[slot].Is(kSkipTransform)) continue;
    for (phi::DenseTensor*& tensor : metas[slot]) {
      if (!tensor->IsInitialized() && tensor->dtype() != phi::DataType::UNDEFINED)
        tensor = NewTensor();
    }
  }
  InferMetaOf(metas);

  phi::KernelContext context(device);
  for (const auto& tensors : inputs) {
    context.EmplaceBackInputs(Pack<paddle::small_vector<const phi::TensorBase*>>(tensors));
  }
  for (const phi::Attribute& attribute : attributes) context.EmplaceBackAttr(attribute);
  for (const auto& tensors : outputs) {
    context.EmplaceBackOutputs(Pack<paddle::small_vector<phi::TensorBase*>>(tensors));
  }
  const bool on_gpu = IsGpu(device->GetPlace()) && !op.gpu_kernels.empty();
  RunKernel(op, KernelFor(op, inputs[op.dtype_input][0]->dtype(), on_gpu), &context);
}

void RunInferMeta(const OpDef& op, phi::InferMetaContext* context) {
  for (size_t slot = 0; slot < op.inputs.size(); ++slot) {
    const auto [begin, end] = context->InputRangeAt(slot);
    if (!op.inputs[slot].Is(kOptional) && (begin == end || !context->InputAt(begin))) {
      Fail(op.inputs[slot].name, op.inputs[slot].Is(kList) ? " is empty" : " is missing");
    }
  }
  KernelFor(op, context->InputAt(context->InputRangeAt(op.dtype_input).first).dtype());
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

void RegisterKernels(const OpDef& op) {
  RegisterAll(op, phi::Backend::CPU, op.kernels);
#ifdef PADDLE_EXT_WITH_GPU
  RegisterAll(op, phi::TransToPhiBackend(GpuPlace(0)), op.gpu_kernels);
#endif
}

}  // namespace paddle_ext
