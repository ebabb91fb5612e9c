#pragma once

#include <string>
#include <vector>

#include "runtime/op/op_def.h"

namespace paddle_ext {

// Loads a library of generated ops and registers them with Paddle, once however often it is
// called. Registers nothing if one of the names is taken.
const std::vector<const OpDef*>& LoadLibrary(const std::string& path);

}  // namespace paddle_ext
