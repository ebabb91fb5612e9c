#include "general_loops.h"

#include "formulas.h"
#include "kernels/base/loops.h"

using namespace paddle_ext;

void ElementsOnCpu(cpu::Machine machine, Span x, const void* y, void* product, void* root) {
  RunElements(machine, x, y, product, root);
}

void RowsOnCpu(cpu::Machine machine, Span x, const void* weight, void* out, void* totals,
               int64_t rows, int64_t width) {
  RunRows(machine, x, weight, out, totals, rows, width);
}
