#include "kernels/cpu/formula/run.h"
#include "runtime/device/device.h"
#include "runtime/device/tensors.h"
#include "runtime/op/formula.h"

namespace paddle_ext::formula {
namespace {

// Paddle leaves an empty tensor without memory.
Array ArrayOf(const phi::DenseTensor* tensor, Length length) {
  if (tensor == nullptr) return {false, nullptr, Element::kFloat32, {}, length};
  return {true, tensor->numel() > 0 ? Mutable(tensor)->data() : nullptr, ElementOf(tensor->dtype()),
          common::vectorize(tensor->dims()), length};
}

// Allocates the outputs.
Call Prepare(const phi::DeviceContext& context, const Signature& signature, Direction direction,
             const Arguments& arguments) {
  Call call{{}, {}, arguments.attributes, signature.reduces};
  const size_t own = signature.inputs.size();
  for (size_t i = 0; i < arguments.inputs.size(); ++i) {
    const phi::DenseTensor* input = arguments.inputs[i];
    // Paddle's ops are lax about the axes of an empty gradient.
    if (i >= own && input != nullptr && input->numel() == 0) input = nullptr;
    const Tensor& tensor = i < own ? signature.inputs[i] : signature.outputs[i - own];
    call.inputs.push_back(ArrayOf(input, tensor.length));
  }
  const auto& results = direction == Direction::kForward ? signature.outputs : signature.inputs;
  for (size_t i = 0; i < results.size(); ++i) {
    phi::DenseTensor* output = arguments.outputs[i];
    if (output != nullptr) context.Alloc(output, output->dtype());
    call.outputs.push_back(ArrayOf(output, results[i].length));
  }
  return call;
}

}  // namespace

void Run(const phi::CPUContext& context, const Signature& signature, Direction direction,
         Kernels kernels, const Arguments& arguments) {
  const Call call = Prepare(context, signature, direction, arguments);
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const phi::DenseTensor* output = arguments.outputs[i];
    if (output != nullptr) cpu::PreferHugePages(call.outputs[i].data, BytesOf(*output));
  }
  cpu::RunFormula(*kernels.cpu(cpu::BestVectorLevel()), call);
}

#ifdef PADDLE_EXT_WITH_GPU
void Run(const phi::GPUContext& context, const Signature& signature, Direction direction,
         Kernels kernels, const Arguments& arguments) {
  const auto device = DeviceOf(context);
  gpu::RunFormula(kernels.gpu, Prepare(context, signature, direction, arguments), device->scratch(),
                  device->stream());
}
#endif

}  // namespace paddle_ext::formula
