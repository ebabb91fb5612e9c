#include <vector>

#include "paddle/phi/core/kernel_context.h"
#include "runtime/device/device.h"
#include "runtime/device/tensors.h"
#include "runtime/op/call.h"

namespace paddle_ext {
namespace {

using phi::DenseTensor;

DenseTensor Download(const phi::GPUContext& gpu, const DenseTensor& tensor) {
  DenseTensor copy;
  copy.Resize(tensor.dims());
  DeviceOf(gpu)->Download(gpu.HostAlloc(&copy, tensor.dtype()), tensor.data(), BytesOf(tensor));
  return copy;
}

// Null unless the op updates that item of that input.
DenseTensor* OutputOf(const OpDef& op, size_t input, int item, phi::KernelContext* context) {
  for (size_t slot = 0; slot < op.outputs.size(); ++slot) {
    if (op.outputs[slot].Is(kInPlace) && op.outputs[slot].source == static_cast<int>(input)) {
      return context->MutableOutputAt<DenseTensor>(context->OutputRangeAt(slot).first + item);
    }
  }
  return nullptr;
}

// An in-place pair that points at a copy on the host for one run.
struct Visit {
  DenseTensor* input;
  DenseTensor* output;
  DenseTensor on_device;

  void Point(const DenseTensor& memory) const {
    input->ShareDataWith(memory);
    output->ShareDataWith(memory);
  }
};

}  // namespace

void RunWithHostInputs(const OpDef& op, const KernelDef& kernel, phi::KernelContext* context) {
  const auto& gpu = context->GetDeviceContext<phi::GPUContext>();
  std::vector<Visit> visits;
  const auto end_visits = [&] {
    for (Visit& visit : visits) {
      const DenseTensor on_host = *visit.input;
      visit.Point(visit.on_device);
      DeviceOf(gpu)->Upload(visit.on_device.data(), on_host.data(), BytesOf(on_host));
    }
  };
  try {
    for (size_t slot = 0; slot < op.inputs.size(); ++slot) {
      if (!op.inputs[slot].Is(kOnHost)) continue;
      const auto [begin, end] = context->InputRangeAt(slot);
      for (int i = begin; i < end; ++i) {
        auto* input = Mutable(context->InputsBetween<DenseTensor>(i, i + 1)[0]);
        if (input == nullptr || !input->initialized() || input->place() == phi::CPUPlace())
          continue;
        const DenseTensor on_host = Download(gpu, *input);
        if (DenseTensor* output = OutputOf(op, slot, i - begin, context)) {
          visits.emplace_back(Visit{input, output, *input}).Point(on_host);
        } else {
          input->ShareDataWith(on_host);
        }
      }
    }
    kernel.run(context);
  } catch (...) {
    end_visits();
    throw;
  }
  end_visits();
}

}  // namespace paddle_ext
