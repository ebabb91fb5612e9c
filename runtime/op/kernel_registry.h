#pragma once

#include "runtime/op/op_def.h"

namespace paddle_ext {

// Puts the op's kernels in phi's registry, where both executors find them.
void RegisterKernels(const OpDef& op);

}  // namespace paddle_ext
