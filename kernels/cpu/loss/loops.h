// The softmax of one row of logits. Built once per vector level.
#pragma once

#include <cstdint>

#include "kernels/cpu/levels.h"
#include "kernels/loss/steps.h"

namespace paddle_ext::cpu {

struct LossLoops {
  // With `only_regular`, a row that has NaN or no finite maximum just gets its bias, and gives
  // false.
  bool (*softmax)(const loss::Softmax& softmax, int64_t row, bool only_regular);
};

PADDLE_EXT_TABLE_FOR_EACH_LEVEL(LossLoops)

}  // namespace paddle_ext::cpu
