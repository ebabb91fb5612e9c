#include "runtime/python/arguments.h"

#include <type_traits>

namespace paddle_ext::python {
namespace {

template <typename T>
const char* Expected() {
  if constexpr (std::is_same_v<T, bool>) return "a bool";
  if constexpr (std::is_same_v<T, int>) return "an int that fits in 32 bits";
  if constexpr (std::is_same_v<T, int64_t>) return "an int that fits in 64 bits";
  if constexpr (std::is_same_v<T, std::string>) return "a str";
  return "a number";
}

// A Tensor of one element converts to a number, and would silently get no gradient.
bool NeedsGradient(py::handle value) {
  if (PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr())) return false;
  return !py::getattr(value, "stop_gradient", py::bool_(true)).cast<bool>() &&
         py::module_::import("paddle").attr("is_grad_enabled")().cast<bool>();
}

// `label` is called only on failure, since a list may have thousands of items.
template <typename T, typename Label>
T Read(py::handle value, const Label& label) {
  if constexpr (kIsVector<T>) {
    if (!py::isinstance<py::iterable>(value) || py::isinstance<py::str>(value)) {
      Fail<TypeError>(label(), " must be a list, got ", Describe(value));
    }
    T items;
    for (const py::handle item : value) {
      items.push_back(Read<typename T::value_type>(
          item, [&] { return Concat(label(), "[", items.size(), "]"); }));
    }
    return items;
  } else {
    // Converting to other types would turn None into false, and truncate a NumPy float.
    const bool convert = std::is_floating_point_v<T>;
    py::detail::make_caster<T> caster;
    if (!caster.load(value, convert)) {
      Fail<TypeError>(label(), " must be ", Expected<T>(), ", got ", Describe(value));
    }
    if (convert && NeedsGradient(value)) {
      Fail(label(), " gets no gradient, but this Tensor needs one; detach it, or declare a Tensor");
    }
    return py::detail::cast_op<T>(caster);
  }
}

}  // namespace

std::string Describe(py::handle value) {
  const bool is_brief = value.is_none() || PyLong_Check(value.ptr()) ||
                        PyFloat_Check(value.ptr()) || PyUnicode_Check(value.ptr());
  return is_brief ? std::string(py::repr(value)) : Concat("a ", Py_TYPE(value.ptr())->tp_name);
}

std::vector<py::handle> ReadInput(const SlotDef& def, py::handle value) {
  if (value.is_none() && def.Is(kOptional)) return {};
  if (!def.Is(kList)) return {value};
  if (!PyList_Check(value.ptr()) && !PyTuple_Check(value.ptr())) {
    Fail<TypeError>(def.name, " must be a list of tensors, got ", Describe(value));
  }
  if (PySequence_Fast_GET_SIZE(value.ptr()) == 0) {
    Fail(def.name, " is empty", def.Is(kOptional) ? "; pass None to leave it out" : "");
  }
  PyObject** items = PySequence_Fast_ITEMS(value.ptr());
  return {items, items + PySequence_Fast_GET_SIZE(value.ptr())};
}

std::vector<phi::Attribute> ReadAttributes(const OpDef& op, const py::tuple& attributes) {
  std::vector<phi::Attribute> values;
  values.reserve(op.attributes.size());
  for (const AttrDef& def : op.attributes) {
    const py::object value = attributes[values.size()];
    values.push_back(VisitAttrType(def.type, [&](auto* tag) -> phi::Attribute {
      return Read<Tagged<decltype(tag)>>(value, [&] { return def.name; });
    }));
  }
  return values;
}

}  // namespace paddle_ext::python
