// The steps of kernels/loss/cross_entropy.h on the CPU.
#pragma once

#include "kernels/cpu/machine.h"
#include "kernels/loss/cross_entropy.h"

namespace paddle_ext::cpu {

void Run(const loss::Softmax& softmax, Machine machine = {});
void Run(const loss::RowMove& move, Machine machine = {});
void Run(const loss::Scaling& scaling, Machine machine = {});
void Run(const loss::Summary& summary, Machine machine = {});

// Half types are multiplied as floats.
void Multiply(Span out, const loss::Operand& a, const loss::Operand& b, bool adds,
              Machine machine = {});

}  // namespace paddle_ext::cpu
