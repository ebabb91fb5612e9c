#include "paddle/pir/include/core/ir_context.h"
#include "paddle/pir/include/core/operation.h"
#include "runtime/abi/paddle_symbols.h"
#include "runtime/pir/build.h"
#include "runtime/python/bindings.h"

namespace paddle_ext::python {

py::list BuildPir(const OpDef& op, const py::tuple& inputs, const py::tuple& attributes) {
  Slots<pir::Value> operands;
  for (size_t slot = 0; slot < op.inputs.size(); ++slot) {
    auto& values = operands.emplace_back();
    for (const py::handle object : ReadInput(op.inputs[slot], inputs[slot])) {
      values.push_back(paddle::pybind::CastPyArg2Value(object.ptr(), op.name, slot, false));
    }
  }
  const Slots<pir::Value> results = BuildPirOp(op, operands, ReadAttributes(op, attributes));
  py::list outputs;
  for (size_t slot = 0; slot < results.size(); ++slot) {
    outputs.append(WriteOutput(op.outputs[slot], results[slot].size(), [&](size_t i) {
      return py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(results[slot][i]));
    }));
  }
  return outputs;
}

bool IsPirOp(const std::string& name) {
  return static_cast<bool>(pir::IrContext::Instance()->GetRegisteredOpInfo(name));
}

void VerifyNeighbours(py::handle object) {
  const pir::Value value =
      paddle::pybind::CastPyArg2Value(object.ptr(), "verify_neighbours", 0, false);
  if (pir::Operation* producer = value.defining_op()) producer->Verify();
  for (auto use = value.use_begin(); use != value.use_end(); ++use) use->owner()->Verify();
}

}  // namespace paddle_ext::python
