#include <pybind11/stl.h>

#include <utility>
#include <vector>

#include "paddle/phi/core/utils/data_type.h"
#include "runtime/op/call.h"
#include "runtime/python/bindings.h"

namespace paddle_ext::python {

py::list InferOldIr(const OpDef& op, const py::tuple& inputs, const py::tuple& attributes) {
  Call call(op);
  for (size_t slot = 0; slot < op.inputs.size(); ++slot) {
    auto& tensors = call.inputs.emplace_back();
    for (const py::handle object : ReadInput(op.inputs[slot], inputs[slot])) {
      const auto [shape, var_type] = object.cast<std::pair<std::vector<int64_t>, int>>();
      tensors.push_back(
          call.NewTensor({phi::TransToPhiDataType(var_type), common::make_ddim(shape)}));
    }
  }
  call.attributes = ReadAttributes(op, attributes);
  call.AddOutputs();
  call.InferMeta();
  py::list outputs;
  for (size_t slot = 0; slot < op.outputs.size(); ++slot) {
    outputs.append(WriteOutput(op.outputs[slot], call.outputs[slot].size(), [&](size_t i) {
      const phi::DenseTensor& tensor = *call.outputs[slot][i];
      return py::make_tuple(common::vectorize(tensor.dims()),
                            phi::TransToProtoVarType(tensor.dtype()));
    }));
  }
  return outputs;
}

}  // namespace paddle_ext::python
