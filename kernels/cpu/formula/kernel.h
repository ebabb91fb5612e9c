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
  void* kept;              // room for the rows of values that one pass leaves for another
  int64_t kept_size;       // in elements, from each to the next
};

struct FormulaKernel {
  void (*of_floats)(const FormulaRow&);
  void (*of_doubles)(const FormulaRow&);
  int kept;
};

}  // namespace paddle_ext::cpu
