// Reads an op's Python arguments, with errors that name the argument and its value.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "kernels/base/errors.h"
#include "paddle/phi/common/place.h"  // attribute.h needs it, and does not include it
#include "paddle/phi/core/attribute.h"
#include "runtime/abi/paddle_symbols.h"
#include "runtime/op/op_def.h"

namespace paddle_ext::python {

namespace py = pybind11;

// The object must be a Tensor.
inline paddle::Tensor& TensorOf(py::handle object) {
  return paddle::pybind::UnSafeGetTensorFromPyObject(object.ptr());
}
inline py::object ObjectOf(const paddle::Tensor& tensor) {
  return py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(tensor, false));
}

// A short description of a value, for a message.
std::string Describe(py::handle value);

// The items of an input. They are borrowed from `value`.
std::vector<py::handle> ReadInput(const SlotDef& def, py::handle value);

std::vector<phi::Attribute> ReadAttributes(const OpDef& op, const py::tuple& attributes);

// An output as Python sees it: None, one item or a list.
template <typename ItemAt>
py::object WriteOutput(const SlotDef& slot, size_t size, const ItemAt& item_at) {
  if (size == 0) return py::none();
  if (!slot.Is(kList)) return item_at(0);
  py::list items(size);
  for (size_t i = 0; i < size; ++i) items[i] = item_at(i);
  return std::move(items);
}

}  // namespace paddle_ext::python
