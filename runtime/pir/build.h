#pragma once

#include <vector>

#include "paddle/phi/common/place.h"  // attribute.h needs it, and does not include it
#include "paddle/phi/core/attribute.h"
#include "paddle/pir/include/core/value.h"
#include "runtime/op/op_def.h"

namespace paddle_ext {

// Adds the op at the current insertion point, and returns its outputs. Intermediate ones may be
// left empty. Adds nothing if the arguments are bad. `wanted` is given for a backward op: see
// Call::AddOutputs.
Slots<pir::Value> BuildPirOp(const OpDef& op, const Slots<pir::Value>& inputs,
                             const std::vector<phi::Attribute>& attributes,
                             const std::vector<bool>& wanted = {});

}  // namespace paddle_ext
