// The parts of paddle_ext._native: an op's entry point for each of Paddle's modes, and the rest.
#pragma once

#include <chrono>

#include "runtime/python/arguments.h"

namespace paddle_ext::python {

// In dygraph, stands for the list of these tensors' gradients without making a Python object for
// each. A tensor that is frozen or has no gradient gives an unallocated one.
struct [[gnu::visibility("hidden")]] GradientsOf {
  py::object tensors;
};

// The indices of the tensors that have a gradient, and not in the memory of their item of `homes`.
std::vector<size_t> GradientsAway(const py::list& tensors, const py::list& homes);

// Runs the op on dygraph tensors, and records it for autograd if need be. Returns the outputs that
// are not intermediate.
py::list RunEager(const OpDef& op, const py::tuple& inputs, const py::tuple& attributes);

// The same for a backward op. Returns one entry for each output. `wanted` is as for
// Call::AddOutputs.
py::list RunOnTensors(const OpDef& op, const py::tuple& inputs,
                      std::vector<phi::Attribute> attributes, const std::vector<bool>& wanted,
                      bool may_record);

// Adds the op to the current PIR program. Returns one entry for each output.
py::list BuildPir(const OpDef& op, const py::tuple& inputs, const py::tuple& attributes);

// Runs the checks of the PIR ops that give and read this value, which also mark those that must
// keep their order.
void VerifyNeighbours(py::handle object);

bool IsPirOp(const std::string& name);

// InferMeta for the old IR, where each tensor is a (shape, VarType number) pair.
py::list InferOldIr(const OpDef& op, const py::tuple& inputs, const py::tuple& attributes);

// Copies between host and device, and the groups and settings of the collectives.
void BindDevices(py::module_* module);

// Hands gradients over while a backward pass is running.
void BindGradients(py::module_* module);

// Whether a wait that began at `since` should end. Safe on any thread.
bool IsInterrupted(std::chrono::steady_clock::time_point since);

// Has the main thread raise it when that next runs Python. It needs the GIL.
void RaiseLater(py::error_already_set error);

// Throws what a signal's handler raised to end a wait, if anything. It needs the GIL.
void RaiseInterruption();

// Throws unless Paddle's libraries lay tensors and autograd's nodes out as we were told. Build
// options that the wheel does not record can change that.
void RequireSameLayouts();

}  // namespace paddle_ext::python
