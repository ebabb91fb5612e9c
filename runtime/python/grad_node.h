// Records an op in dygraph's autograd, as a node of the same kind as a built-in op's. A PyLayer
// would cost more than the whole call, and crashes when a retained graph is run again.
#pragma once

#include <memory>

#include "runtime/op/call.h"
#include "runtime/python/arguments.h"

namespace paddle_ext::python {

class GradNode;

// Null unless a gradient is needed. It comes before the kernel, which may overwrite an input.
std::shared_ptr<GradNode> StartRecording(const Call& call, const Slots<py::handle>& inputs);
// Takes the intermediate outputs too. Both need the GIL.
void FinishRecording(const std::shared_ptr<GradNode>& node, const py::list& outputs);

bool StopsGradient(py::handle tensor);

}  // namespace paddle_ext::python
