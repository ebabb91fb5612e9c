// Paddle's two executors, its translator and its savers each know a different part of phi's
// attribute types. So graphs store only the plain types, which all of them know, and a kernel's
// Scalar, IntArray or DataType is made from those. python/paddle_ext/_dispatch/stored.py writes
// them.
#pragma once

#include "paddle/phi/common/place.h"  // attribute.h needs it, and does not include it
#include "paddle/phi/core/attribute.h"
#include "runtime/op/op_def.h"

namespace paddle_ext {

// What a kernel takes for a stored value.
phi::Attribute Decode(const AttrDef& def, const phi::Attribute& stored);

}  // namespace paddle_ext
