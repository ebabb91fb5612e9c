#include "runtime/op/registry.h"

#include <dlfcn.h>

#include <array>
#include <map>
#include <utility>

#include "kernels/base/errors.h"
#include "paddle/phi/core/compat/convert_utils.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"
#include "runtime/device/places.h"
#include "runtime/device/tensors.h"
#include "runtime/op/call.h"
#include "runtime/op/guard.h"

namespace paddle_ext {
namespace {

// The old IR's executor reads each attribute as the type that the kernel claims to take.
phi::AttributeType StoredType(AttrType type) {
  using Type = phi::AttributeType;
  constexpr std::array kInOrder{Type::BOOL,     Type::INT32,  Type::INT64,  Type::FLOAT32,
                                Type::FLOAT64,  Type::STRING, Type::INT32S, Type::INT64S,
                                Type::FLOAT32S, Type::STRINGS};
  return kInOrder.at(static_cast<size_t>(type));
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

// phi marks an absent slot with one null item.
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
  call.copies_views = true;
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
  for (size_t i = 0; i < op.attributes.size(); ++i) {
    kernel.mutable_args_def()->attribute_defs()[i].type_index = StoredType(op.attributes[i].type);
  }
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

// To find what AMP may cast, Paddle converts the dtype of every registered kernel, and Paddle 2
// raises on these. No spec can ask for a kernel for them.
bool IsKnownToOldIr(phi::DataType dtype) {
  using Type = phi::DataType;
  return dtype != Type::UINT16 && dtype != Type::UINT32 && dtype != Type::UINT64;
}

void RegisterAll(const OpDef& op, phi::Backend backend, const std::vector<KernelDef>& kernels) {
  if (kernels.empty()) return;
  const auto dispatch = [&op](phi::KernelContext* context) { InferAndDispatch(op, context); };
  if (!IsDirect(op)) {
    for (int dtype = 0; dtype < static_cast<int>(phi::DataType::NUM_DATA_TYPES); ++dtype) {
      if (!IsKnownToOldIr(static_cast<phi::DataType>(dtype))) continue;
      Register(op, backend, static_cast<phi::DataType>(dtype), kernels.front(), dispatch);
    }
    return;
  }
  for (const KernelDef& kernel : kernels) {
    Register(op, backend, kernel.dtype, kernel,
             [&op, &kernel](phi::KernelContext* context) { RunKernel(op, kernel, context); });
  }
  Register(op, backend, phi::DataType::ALL_DTYPE, kernels.front(), dispatch);
}

// Both executors find them in phi's registry.
void RegisterKernels(const OpDef& op) {
  RegisterAll(op, phi::Backend::CPU, op.kernels);
#ifdef PADDLE_EXT_WITH_GPU
  RegisterAll(op, phi::TransToPhiBackend(GpuPlace(0)), op.gpu_kernels);
#endif
}

template <typename Function>
Function* Entry(void* library, const char* name) {
  void* entry = dlsym(library, name);
  if (entry == nullptr) Fail<std::runtime_error>("not a library of generated ops: ", dlerror());
  return reinterpret_cast<Function*>(entry);
}

}  // namespace

const std::vector<const OpDef*>& LoadLibrary(const std::string& path) {
  static std::map<void*, std::vector<const OpDef*>> loaded;
  // Never closed: Paddle keeps pointers into it.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) Fail<std::runtime_error>(dlerror());
  if (const auto found = loaded.find(library); found != loaded.end()) return found->second;

  std::vector<const OpDef*> ops;
  Entry<void(std::vector<const OpDef*>*)>(library, "paddle_ext_list_ops")(&ops);
  for (const OpDef* op : ops) {
    if (phi::KernelFactory::Instance().kernels().count(op->type) != 0) {
      Fail<std::runtime_error>(path, " defines the op ", op->type, ", which already exists");
    }
  }
  for (const OpDef* op : ops) {
    RegisterKernels(*op);
    RegisterOldIrOp(*op);
  }
#ifndef PADDLE_EXT_PADDLE2
  Entry<void()>(library, "paddle_ext_register_pir_ops")();
#endif
  return loaded[library] = ops;
}

}  // namespace paddle_ext
