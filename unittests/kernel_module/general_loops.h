#pragma once

#include "kernels/base/span.h"
#include "kernels/cpu/machine.h"

// The functions of formulas.h, on the CPU.
void ElementsOnCpu(paddle_ext::cpu::Machine machine, paddle_ext::Span x, const void* y,
                   void* product, void* root);
void RowsOnCpu(paddle_ext::cpu::Machine machine, paddle_ext::Span x, const void* weight, void* out,
               void* totals, int64_t rows, int64_t width);
