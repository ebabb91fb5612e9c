// The steps of kernels/loss/cross_entropy.h on the CPU.
#pragma once

#include <functional>

#include "kernels/cpu/machine.h"
#include "kernels/loss/cross_entropy.h"

namespace paddle_ext::cpu {

// The softmax, in place, of a row of floats that has NaN or no finite maximum. It must not throw.
using IrregularSoftmax = std::function<void(float* row, int64_t size)>;

// Without `irregular`, and with smoothing or another type than float, such a row gives NaN.
void Run(const loss::Softmax& softmax, const IrregularSoftmax& irregular = {},
         Machine machine = {});
void Run(const loss::RowMove& move, Machine machine = {});
void Run(const loss::Scaling& scaling, Machine machine = {});
void Run(const loss::Summary& summary, Machine machine = {});

// Half types are multiplied as floats.
void Multiply(Span out, const loss::Operand& a, const loss::Operand& b, bool adds,
              Machine machine = {});

}  // namespace paddle_ext::cpu
