// paddle_ext._native. It knows no op: each arrives through load_library.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <exception>
#include <memory>
#include <string>

#include "runtime/device/places.h"
#include "runtime/op/from_python.h"
#include "runtime/op/guard.h"
#include "runtime/op/memory_watch.h"
#include "runtime/op/meta.h"
#include "runtime/op/registry.h"
#include "runtime/pir/in_order.h"
#include "runtime/python/bindings.h"

namespace paddle_ext::python {
namespace {

auto Guard(py::list (*mode)(const OpDef&, const py::tuple&, const py::tuple&)) {
  return [mode](const OpDef& op, const py::tuple& inputs, const py::tuple& attributes) {
    try {
      return mode(op, inputs, attributes);
    } catch (const py::error_already_set&) {
      throw;
#ifdef PADDLE_EXT_PADDLE2  // see guard.cc
    } catch (const TypeError& error) {
      throw py::type_error(Concat(op.name, ": ", error.what()));
#endif
    } catch (...) {
      RaiseInterruption();
      RethrowForPaddle(op);
    }
  };
}

py::list DtypeNames(const OpDef& op) {
  py::list names;
  for (const KernelDef& kernel : op.kernels) names.append(meta::Show(kernel.dtype));
  return names;
}

py::dict LoadOps(const std::string& path) {
  py::dict ops;
  try {
    for (const OpDef* op : LoadLibrary(path)) {
      ops[op->type.c_str()] = py::cast(op, py::return_value_policy::reference);
    }
  } catch (const std::runtime_error& error) {
    throw py::import_error(error.what());
  }
  return ops;
}

py::list WatchMemoryFromPython(std::optional<uint8_t> fill) {
  py::list found;
  for (const StillFilled& each : WatchMemory(fill)) {
    found.append(py::make_tuple(each.run, each.op, each.output, each.shape, each.elements));
  }
  return found;
}

// Kernels run on threads that may not wait for the GIL, so the main thread warns a moment later.
void WarnInPython(const std::string& message) {
  const auto warn = [](void* text) {
    const std::unique_ptr<std::string> owned(static_cast<std::string*>(text));
    return PyErr_WarnEx(PyExc_RuntimeWarning, owned->c_str(), 1);
  };
  auto* text = new std::string(message);
  if (Py_AddPendingCall(warn, text) != 0) delete text;  // the queue is full of warnings already
}

// Whether auto_cast may be on. To ask Paddle from Python adds a third to a small op's call.
bool MayCast() {
#ifdef PADDLE_EXT_PADDLE2
  return true;
#else
  namespace imperative = paddle::imperative;
  return imperative::GetCurrentAmpAttrs()->GetAmpLevel() != imperative::AmpLevel::kOff;
#endif
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const PaddleError&) {
      paddle::pybind::ThrowExceptionToPython(error);
    }
  });

  RequireSameLayouts();  // pybind11 makes its errors ImportErrors
  SetWarningHandler(WarnInPython);

  py::class_<OpDef>(module, "Op", py::module_local())
      .def_property_readonly("name", [](const OpDef& op) { return op.name; })
      .def_readonly("collective", &OpDef::collective)
      .def_property_readonly("on_gpu", [](const OpDef& op) { return !op.gpu_kernels.empty(); })
      .def_property_readonly("dtypes", DtypeNames)
      .def("run_eager", Guard(RunEager))
      .def("build_pir", Guard(BuildPir))
      .def("infer_old_ir", Guard(InferOldIr));
  py::class_<GradientsOf>(module, "GradientsOf", py::module_local()).def(py::init<py::object>());
  module.def("may_cast", MayCast);
  module.def("gradients_away", GradientsAway);
  BindDevices(&module);
  module.def("load_library", LoadOps);
  module.def("watch_memory", WatchMemoryFromPython);
  BindGradients(&module);
  module.def("register_old_ir_type", RegisterOldIrType);
#ifndef PADDLE_EXT_PADDLE2
  module.def("is_pir_op", IsPirOp);
  module.def("verify_neighbours", VerifyNeighbours);
  module.def("use_host_arena", UseHostArena);
  module.def("honour_in_order_marks", HonourInOrderMarks);
  module.attr("IN_ORDER") = kInOrderAttribute;
#endif
}

}  // namespace paddle_ext::python
