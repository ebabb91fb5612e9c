#include "kernels/cpu/formula/run.h"
#include "unittests/formula_module/call.h"

using namespace paddle_ext;

extern "C" int best_level() { return static_cast<int>(cpu::BestVectorLevel()); }

extern "C" void run_on_cpu(const cpu::FormulaKernel* kernel, const int64_t* numbers,
                           const double* attributes, int threads) {
  cpu::RunFormula(*kernel, CallOf(numbers, attributes), threads);
}

extern "C" int64_t scratch_bytes(const int64_t* numbers, const double* attributes) {
  return formula::Schedule(CallOf(numbers, attributes), cpu::kFormulaTiling).scratch_bytes();
}
