// The formulas of unittests/support/formula_kernels.py, which calls this through ctypes.
#include "generated/formulas_gpu.cu"  // NOLINT(bugprone-suspicious-include)
#include "kernels/gpu/formula/run.h"
#include "unittests/formula_module/call.h"

using namespace paddle_ext;

extern "C" void run_on_gpu(gpu::FormulaLauncher launch, const int64_t* numbers,
                           const double* attributes, gpu::Stream stream) {
  gpu::DeviceMemory memory;
  const auto lend = [&](int64_t bytes) {
    memory = gpu::AllocateDevice(bytes);
    return Span{memory.get(), bytes, Element::kByte};
  };
  gpu::RunFormula(launch, CallOf(numbers, attributes), lend, stream);
  gpu::Synchronize(stream);
}
