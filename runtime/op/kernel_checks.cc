#include "runtime/op/kernel_checks.h"

#include "kernels/base/errors.h"
#include "runtime/device/tensors.h"
#include "runtime/op/meta.h"

namespace paddle_ext {
namespace {

thread_local const OpDef* running_op = nullptr;

std::string InBracketsAfter(const std::string& text, const std::string& words) {
  const size_t found = text.find(words + " (");
  if (found == std::string::npos) return {};
  const size_t begin = found + words.size() + 2;
  return text.substr(begin, text.find(')', begin) - begin);
}

[[noreturn]] void FailUnallocated(const std::string& label) {
  Fail<std::runtime_error>("the kernel has not allocated the output ", label,
                           "; call dev_ctx.template Alloc<T>(", label,
                           ") before it writes or returns");
}

}  // namespace

KernelChecks::KernelChecks(const OpDef& op, phi::KernelContext* context)
    : op_(op), context_(context), enclosing_(running_op) {
  ForEachOutput(op, context, [&](const SlotDef& slot, int, const phi::DenseTensor* tensor) {
    if (!slot.Is(kInPlace)) dtypes_.push_back(tensor->dtype());
  });
  running_op = &op;
}

KernelChecks::~KernelChecks() { running_op = enclosing_; }

const OpDef* KernelChecks::Running() { return running_op; }

void KernelChecks::RequireOutputs() const {
  size_t next = 0;
  ForEachOutput(op_, context_, [&](const SlotDef& slot, int index, phi::DenseTensor* tensor) {
    if (slot.Is(kInPlace)) return;
    const phi::DataType dtype = dtypes_[next++];
    if (dtype == phi::DataType::UNDEFINED) return;
    if (tensor->Holder() == nullptr) {
      // Many of Paddle's kernels fill an intermediate or optional output only when they train.
      const bool is_optional = slot.Is(kOptional) && !slot.Is(kIfWanted);
      if (is_optional || slot.Is(kIntermediate) || slot.Is(kView)) return;
      if (tensor->numel() != 0) FailUnallocated(slot.Label(index));
      context_->GetDeviceContext<phi::DeviceContext>().Alloc(tensor, dtype);
    } else if (tensor->dtype() != dtype) {
      Fail<std::runtime_error>("InferMeta gives the output ", slot.Label(index), " the dtype ",
                               meta::Show(dtype), ", but the kernel allocates it as ",
                               meta::Show(tensor->dtype()),
                               "; change the type in Alloc, or the output's rule in the spec");
    } else if (static_cast<int64_t>(tensor->capacity()) < BytesOf(*tensor) &&
               tensor->meta().is_contiguous()) {
      Fail<std::runtime_error>("the output ", slot.Label(index), " has the shape ",
                               meta::Show(tensor->dims()), ", but only ", tensor->capacity(),
                               " bytes; the kernel must call Resize before Alloc");
    }
  });
}

void KernelChecks::Explain(const std::string& error) const {
  ExplainDtype(error);
  if (error.find("Tensor holds no memory") == std::string::npos) return;
  for (size_t i = 0; i < context_->InputsSize(); ++i) {
    const phi::DenseTensor* input = context_->InputsBetween<phi::DenseTensor>(i, i + 1)[0];
    if (input != nullptr && input->Holder() == nullptr) return;  // it may have been this one
  }
  ForEachOutput(op_, context_, [](const SlotDef& slot, int index, const phi::DenseTensor* tensor) {
    if (tensor->Holder() == nullptr) FailUnallocated(slot.Label(index));
  });
}

// DenseTensor::data<T>() names the two dtypes, but not the tensor.
void KernelChecks::ExplainDtype(const std::string& error) const {
  const std::string wanted = InBracketsAfter(error, "we are trying to retrieve");
  const std::string held = InBracketsAfter(error, "does not match the type of data");
  std::string suspects;
  for (size_t slot = 0; slot < op_.inputs.size(); ++slot) {
    const auto [begin, end] = context_->InputRangeAt(slot);
    const auto inputs = context_->InputsBetween<phi::DenseTensor>(begin, end);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i] == nullptr || meta::Show(inputs[i]->dtype()) != held) continue;
      suspects += (suspects.empty() ? "" : " or ") + op_.inputs[slot].Label(i);
    }
  }
  if (suspects.empty()) return;
  Fail<TypeError>(suspects, " has dtype ", held, ", but the kernel reads it as ", wanted,
                  "; cast it to ", wanted, ", or have the kernel read it as what it is");
}

}  // namespace paddle_ext
