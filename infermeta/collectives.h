#pragma once

#include "runtime/meta.h"

namespace ext_ops {

// `axis` counted from the front.
int ResolveAxis(const char* name, int axis, const phi::DDim& dims);

}  // namespace ext_ops
