// An op's entry points from Python, one for each of Paddle's modes.
#pragma once

#include "runtime/python/arguments.h"

namespace paddle_ext::python {

// In dygraph, stands for the list of these tensors' gradients without making a Python object for
// each. A tensor that is frozen or has no gradient gives an unallocated one.
struct [[gnu::visibility("hidden")]] GradientsOf {
  py::object tensors;
};

// Runs the op on dygraph tensors, with no autograd node. Returns one entry for each output;
// intermediate ones are None unless `keep_intermediate`.
py::list RunEager(const OpDef& op, const py::tuple& inputs, const py::tuple& attributes,
                  bool keep_intermediate);

// Adds the op to the current PIR program. Returns one entry for each output.
py::list BuildPir(const OpDef& op, const py::tuple& inputs, const py::tuple& attributes);

// InferMeta for the old IR, where each tensor is a (shape, VarType number) pair.
py::list InferOldIr(const OpDef& op, const py::tuple& inputs, const py::tuple& attributes);

}  // namespace paddle_ext::python
