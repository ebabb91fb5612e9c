// A plug-in device for Paddle. Its memory is the host's, but Paddle takes it for another place, and
// so picks kernels and moves tensors as it would for a GPU.
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/core/compat/convert_utils.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace {

constexpr const char* kName = "accelerator";

class Relabelled final : public phi::Allocation {
 public:
  Relabelled(const std::shared_ptr<phi::Allocation>& memory, const phi::Place& place)
      : Allocation(memory->ptr(), memory->size(), place) {
    const auto* earlier = dynamic_cast<const Relabelled*>(memory.get());
    memory_ = earlier != nullptr ? earlier->memory_ : memory;
  }

 private:
  std::shared_ptr<phi::Allocation> memory_;
};

void Relabel(phi::TensorBase* tensor, const phi::Place& place) {
  if (tensor == nullptr || !phi::DenseTensor::classof(tensor)) return;
  auto* dense = static_cast<phi::DenseTensor*>(tensor);
  if (!dense->IsInitialized() || dense->Holder()->place() == place) return;
  const auto memory = std::make_shared<Relabelled>(dense->MoveMemoryHolder(), place);
  dense->ShareBufferWith(phi::DenseTensor(memory, dense->meta()), /*only_buffer=*/true);
}

void RunOnCpu(const phi::Kernel& kernel, const phi::Place& results, phi::KernelContext context) {
  context.SetDeviceContext(phi::DeviceContextPool::Instance().Get(phi::CPUPlace()));
  std::vector<phi::DenseTensor> inputs(context.InputsSize());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const phi::TensorBase* input = context.MutableInputAt(i);
    if (input == nullptr || !phi::DenseTensor::classof(input)) continue;
    inputs[i] = *static_cast<const phi::DenseTensor*>(input);
    Relabel(&inputs[i], phi::CPUPlace());
    context.UpdataInput(i, &inputs[i]);
  }
  const auto label_outputs = [&](const phi::Place& place) {
    for (size_t i = 0; i < context.OutputsSize(); ++i) Relabel(context.MutableOutputAt(i), place);
  };
  label_outputs(phi::CPUPlace());
  kernel(&context);
  label_outputs(results);
}

phi::Kernel Borrow(const std::string& name, const phi::Kernel& kernel, const phi::Place& place) {
  const phi::Place results = name == "memcpy_d2h" ? phi::CPUPlace() : place;
  const auto cpu = std::make_shared<phi::Kernel>(kernel);
  phi::Kernel borrowed(
      [=](const phi::KernelContext* context) { RunOnCpu(*cpu, results, *context); },
      reinterpret_cast<void*>(std::abort));
  *borrowed.mutable_args_def() = kernel.args_def();
  for (phi::TensorArgDef& input : borrowed.mutable_args_def()->input_defs()) {
    if (input.backend == phi::Backend::CPU) input.SetBackend(phi::TransToPhiBackend(place));
  }
  for (phi::TensorArgDef& output : borrowed.mutable_args_def()->output_defs()) {
    output.SetBackend(phi::TransToPhiBackend(results));
  }
  return borrowed;
}

phi::KernelNameMap WithBorrowedKernels() {
  const phi::CustomPlace place(kName, 0);
  phi::KernelNameMap all = phi::KernelFactory::Instance().kernels();
  for (auto& [name, kernels] : all) {
    if (name.rfind("ext_", 0) == 0 || name.rfind("shape", 0) == 0) continue;
    for (const auto& [key, kernel] : phi::KernelKeyMap(kernels)) {
      if (key.backend() == phi::Backend::CPU && kernel.GetVariadicKernelFn<void*>() != nullptr) {
        const phi::KernelKey lent(phi::TransToPhiBackend(place), key.layout(), key.dtype());
        kernels[lent] = Borrow(name, kernel, place);
      }
    }
  }
  return all;
}

template <typename... Arguments>
void DoNothing(C_Status (*&function)(Arguments...)) {
  function = [](Arguments...) { return C_SUCCESS; };
}

template <typename Function>
C_Status Do(const Function& action) {
  action();
  return C_SUCCESS;
}

}  // namespace

// Gives the device the CPU's kernels, or takes them back. They serve only the executors: dygraph
// calls a kernel in another way, and falls back to the CPU by itself.
extern "C" void lend_cpu_kernels(bool lend) {
  static auto* const other = new phi::KernelNameMap(WithBorrowedKernels());
  static bool is_lent = false;
  if (std::exchange(is_lent, lend) != lend) other->swap(phi::KernelFactory::Instance().kernels());
}

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>(kName);
  params->sub_device_type = const_cast<char*>("");
  C_DeviceInterface& api = *params->interface;
  DoNothing(api.set_device);
  DoNothing(api.create_stream);
  DoNothing(api.destroy_stream);
  DoNothing(api.create_event);
  DoNothing(api.record_event);
  DoNothing(api.destroy_event);
  DoNothing(api.synchronize_device);
  DoNothing(api.synchronize_stream);
  DoNothing(api.synchronize_event);
  DoNothing(api.stream_wait_event);
  api.get_device = [](C_Device device) { return Do([&] { device->id = 0; }); };
  api.get_device_count = [](size_t* count) { return Do([&] { *count = 1; }); };
  api.get_device_list = [](size_t* devices) { return Do([&] { *devices = 0; }); };
  api.device_min_chunk_size = [](C_Device, size_t* size) { return Do([&] { *size = 256; }); };
  api.device_memory_stats = [](C_Device, size_t* total, size_t* available) {
    return Do([&] { *total = *available = size_t{8} << 30; });
  };
  api.device_memory_allocate = [](C_Device, void** memory, size_t size) {
    return posix_memalign(memory, 256, size) == 0 ? C_SUCCESS : C_FAILED;
  };
  api.device_memory_deallocate = [](C_Device, void* memory, size_t) {
    return Do([&] { std::free(memory); });
  };
  api.memory_copy_h2d = api.memory_copy_d2h =
      api.memory_copy_d2d = [](C_Device, void* to, const void* from, size_t size) {
        return Do([&] { std::memmove(to, from, size); });
      };
}
