// The formulas of unittests/support/formula_kernels.py, which calls this through ctypes.
#include "generated/formulas_gpu.cu"  // NOLINT(bugprone-suspicious-include)
#include "kernels/gpu/formula/run.h"
#include "unittests/formula_module/call.h"

using namespace paddle_ext;

extern "C" void run_on_gpu(gpu::FormulaLauncher launch, const int64_t* numbers,
                           const double* attributes, void* (*lend)(int64_t), gpu::Stream stream) {
  const auto scratch = [&](int64_t bytes) { return Span{lend(bytes), bytes, Element::kByte}; };
  gpu::RunFormula(launch, CallOf(numbers, attributes), scratch, stream);
}
