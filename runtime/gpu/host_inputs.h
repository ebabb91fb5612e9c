#pragma once

#include "runtime/op/op_def.h"

namespace paddle_ext {

// Runs a GPU kernel with its `host` inputs on the host. PIR keeps every parameter on the device,
// and its own copies would wait for the stream at every run and lose what is changed in place.
//
// An input that is only read moves to the host for good, so only the first run waits. One that is
// updated goes there and back each time.
void RunWithHostInputs(const OpDef& op, const KernelDef& kernel, phi::KernelContext* context);

}  // namespace paddle_ext
