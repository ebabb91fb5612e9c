#pragma once

#include "runtime/op/meta.h"

namespace ext_ops {

// `axis` counted from the front.
inline int ResolveAxis(const char* name, int axis, const phi::DDim& dims) {
  if (axis < -dims.size() || axis >= dims.size()) {
    paddle_ext::Fail(name, " ", axis, " is out of range for shape ", paddle_ext::meta::Show(dims));
  }
  return axis < 0 ? axis + dims.size() : axis;
}

}  // namespace ext_ops
