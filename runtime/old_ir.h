#pragma once

#include "runtime/op_def.h"

namespace paddle_ext {

// Makes the old IR's executor run the op's kernel. Its slots, build-time shapes and gradient are
// declared from Python (paddle_ext/_dispatch/old_ir.py), since Paddle ships no headers for them.
void RegisterOldIrOp(const OpDef& op);

}  // namespace paddle_ext
