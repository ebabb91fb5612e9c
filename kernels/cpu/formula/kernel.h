// What a formula is compiled to on the CPU, once for each vector level.
#pragma once

#include <cstdint>

#include "kernels/cpu/levels.h"
#include "kernels/formula/view.h"

namespace paddle_ext::cpu {

// So many doubles take the place of an output that adds up its columns.
constexpr int kSumLanes = 16;

struct FormulaRow {
  const formula::View* inputs;
  const formula::View* outputs;
  const double* attributes;
  const int64_t* sizes;    // from each piece to the next
  const int64_t* columns;  // how many of those to compute
};

struct FormulaKernel {
  void (*of_floats)(const FormulaRow&);
  void (*of_doubles)(const FormulaRow&);
};

}  // namespace paddle_ext::cpu
