// Makes ops known to Paddle.
#pragma once

#include <string>
#include <vector>

#include "runtime/op/op_def.h"

namespace paddle_ext {

// Loads a library of generated ops and registers them with Paddle, once however often it is
// called. Registers nothing if one of the names is taken.
const std::vector<const OpDef*>& LoadLibrary(const std::string& path);

// Only puts the name in the old IR's registry, so that a program can hold such an op.
void RegisterOldIrType(const std::string& type);

// Makes the old IR's executor run the op's kernel. Its slots, build-time shapes and gradient are
// declared from Python (paddle_ext/_dispatch/old_ir.py), since Paddle ships no headers for them.
void RegisterOldIrOp(const OpDef& op);

}  // namespace paddle_ext
