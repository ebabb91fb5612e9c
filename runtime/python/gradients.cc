#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "runtime/device/tensors.h"
#include "runtime/op/from_python.h"
#include "runtime/python/bindings.h"
#include "runtime/python/paddle_autograd.h"

namespace paddle_ext::python {
namespace {

// For a function that Paddle calls, and whose error it would drop or misreport. That includes the
// KeyboardInterrupt of a Ctrl-C. The main thread raises it once it runs Python again.
template <typename... Arguments>
void CallAndRaiseLater(const py::object& function, const Arguments&... arguments) {
  try {
    function(arguments...);
  } catch (py::error_already_set& error) {
    RaiseLater(std::move(error));
  }
}

// Any thread may call the result, and destroy it.
std::function<void(const paddle::Tensor&)> ListenerOf(py::object function) {
  const auto release = [](const py::object* object) {
    const py::gil_scoped_acquire acquire;
    delete object;
  };
  const std::shared_ptr<py::object> held(new py::object(std::move(function)), release);
  return [held](const paddle::Tensor& tensor) {
    const py::gil_scoped_acquire acquire;
    CallAndRaiseLater(*held, ObjectOf(tensor));
  };
}

// Each value is a tensor and a function. Either may be None, and both empty the slot.
void FillTensorSlots(const py::dict& values) {
  std::vector<std::pair<int64_t, TensorSlot>> changes;
  for (const auto& [number, value] : values) {
    const auto [tensor, function] = value.cast<std::pair<py::object, py::object>>();
    TensorSlot& slot = changes.emplace_back(number.cast<int64_t>(), TensorSlot{}).second;
    if (!tensor.is_none()) slot.tensor = TensorOf(tensor);
    if (!function.is_none()) slot.listener = ListenerOf(function);
  }
  TensorSlots& slots = TheTensorSlots();
  const std::scoped_lock lock(slots.mutex);
  for (auto& [number, slot] : changes) {
    const bool is_empty = !slot.tensor.defined() && !slot.listener;
    std::swap(slots.tensors[number], slot);  // so that the old one ends after the lock
    if (is_empty) slots.tensors.erase(number);
  }
}

// Leaves the leaf without a gradient. Paddle's clear_gradient would also take the memory from any
// other tensor that autograd has given the same one. Returns the gradient, contiguous, or None
// if there is no dense one.
py::object TakeGradient(py::handle leaf) {
  paddle::Tensor* grad = egr::EagerUtils::mutable_grad(TensorOf(leaf));
  if (grad == nullptr || !grad->initialized() || !grad->is_dense_tensor()) return py::none();
  const auto dense = std::make_shared<phi::DenseTensor>(
      Contiguous(static_cast<const phi::DenseTensor&>(*grad->impl())));
  grad->set_impl(nullptr);
  return ObjectOf(paddle::Tensor(dense));
}

}  // namespace

void BindGradients(py::module_* module) {
  module->def("fill_tensor_slots", FillTensorSlots);
  module->def("take_gradient", TakeGradient);
  module->def("call_and_raise_later", CallAndRaiseLater<py::object>);
}

}  // namespace paddle_ext::python
