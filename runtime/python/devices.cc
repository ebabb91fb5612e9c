#include <pybind11/stl.h>

#include <optional>
#include <tuple>

#include "kernels/base/errors.h"
#include "runtime/device/device.h"
#include "runtime/device/places.h"
#include "runtime/distributed/process_group.h"
#include "runtime/gpu/nccl.h"
#include "runtime/op/from_python.h"
#include "runtime/python/bindings.h"

namespace paddle_ext::python {
namespace {

using Gpu = std::optional<int>;  // its id, or none for the CPU

#ifndef PADDLE_EXT_WITH_GPU
[[noreturn]] void RefuseGpu() {
  Fail<std::runtime_error>("paddle_ext was built without its GPU kernels");
}
#endif

std::unique_ptr<Device> DeviceAt(Gpu gpu) {
  if (!gpu) return DeviceOf(*static_cast<phi::CPUContext*>(ContextAt(phi::CPUPlace())));
#ifdef PADDLE_EXT_WITH_GPU
  return DeviceOf(*static_cast<phi::GPUContext*>(ContextAt(GpuPlace(*gpu))));
#else
  RefuseGpu();
#endif
}

// For work that may wait.
template <typename Body>
auto OnDevice(Gpu gpu, const Body& body) {
  try {
    const py::gil_scoped_release release;
    return body(*DeviceAt(gpu));
  } catch (...) {
    RaiseInterruption();
    throw;
  }
}

std::pair<std::string, std::string> ExplainRoute(Gpu gpu, int group_id, const std::string& kind,
                                                 const std::string& dtype, int64_t size,
                                                 const std::string& reduction) {
  const auto call =
      comm::Collective::Of(comm::ParseKind(kind), {nullptr, size, comm::ParseElement(dtype)},
                           comm::ParseReduction(reduction));
  std::string reason;
  const comm::Route route =
      OnDevice(gpu, [&](Device& device) { return device.Group(group_id)->Explain(call, &reason); });
  return {comm::Name(route), reason};
}

comm::Caller IdentifyThread() {
  // An executor's thread must not wait for the GIL, which the program's own may be holding.
  if (PyGILState_GetThisThreadState() == nullptr) return {};
  const py::gil_scoped_acquire acquire;
  const py::object found = py::module_::import("paddle_ext._threads").attr("identify")();
  if (found.is_none()) return {};
  const auto [thread, pool] = found.cast<std::pair<uint32_t, uint32_t>>();
  return {thread, pool};
}

void* Pointer(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// An address, a number of elements and the name of their dtype.
using Memory = std::tuple<uintptr_t, int64_t, std::string>;

Span SpanAt(const Memory& memory) {
  const auto& [address, size, dtype] = memory;
  return {Pointer(address), size, comm::ParseElement(dtype)};
}

void CopyMemory(Gpu gpu, const Memory& target, const Memory& source) {
  const Span to = SpanAt(target);
  const Span from = SpanAt(source);
  OnDevice(gpu, [&](Device& device) {
    to.element == from.element ? device.Copy(to.data, from.data, to.bytes())
                               : device.Convert(to, from);
  });
}

// In place. Without an owner, every rank gets the result.
void ReduceMemory(Gpu gpu, int group_id, const Memory& memory, const std::string& how,
                  std::optional<int> owner) {
  const Span values = SpanAt(memory);
  const Reduction reduction = comm::ParseReduction(how);
  OnDevice(gpu, [&](Device& device) {
    Communicator* group = device.Group(group_id);
    owner ? group->Reduce(values, reduction, *owner) : group->AllReduce(values, reduction);
  });
}

}  // namespace

void BindDevices(py::module_* module) {
  module->def("download", [](Gpu gpu, uintptr_t host, uintptr_t from, int64_t bytes) {
    OnDevice(gpu, [&](Device& device) { device.Download(Pointer(host), Pointer(from), bytes); });
  });
  module->def("upload", [](Gpu gpu, uintptr_t to, uintptr_t host, int64_t bytes) {
    OnDevice(gpu, [&](Device& device) { device.Upload(Pointer(to), Pointer(host), bytes); });
  });
  module->def("zero", [](Gpu gpu, uintptr_t to, int64_t bytes) {
    OnDevice(gpu, [&](Device& device) { device.Zero({Pointer(to), bytes, Element::kByte}); });
  });
  module->def("copy", CopyMemory);
  module->def("add", [](Gpu gpu, const Memory& to, const Memory& from) {
    OnDevice(gpu, [&](Device& device) { device.Add(SpanAt(to), SpanAt(from)); });
  });
  module->def("reduce", ReduceMemory);

  comm::Settings& settings = CollectiveSettings();
  settings.warn = Warn;
  settings.interrupted = IsInterrupted;
  settings.caller = CurrentCaller;
  IdentifyCallersWith(IdentifyThread);
  module->def("call_for_optimizer", CallForOptimizer);
  module->def("define_group", DefineGroup);
  module->def("define_background_group", DefineBackgroundGroup);
  module->def("set_background_timeout", SetBackgroundTimeout);
#ifdef PADDLE_EXT_WITH_GPU
  module->def("make_nccl_id", [] { return py::bytes(MakeNcclId()); });
  module->def("define_nccl", DefineNccl);
#else
  for (const char* name : {"make_nccl_id", "define_nccl"}) {
    module->def(name, [](const py::args&) { RefuseGpu(); });
  }
#endif
  module->def("explain_route", ExplainRoute);
  module->def("finish_collectives",
              [](Gpu gpu) { OnDevice(gpu, [](Device& device) { device.FinishCollectives(); }); });
  module->def("leave_groups",
              [](Gpu gpu) { OnDevice(gpu, [](Device& device) { device.LeaveGroups(); }); });
  module->def("set_timeout", [&](double seconds) { settings.timeout_seconds = seconds; });
  module->def("force_route", [&](const std::optional<std::string>& name) {
    settings.forced_route = name ? std::optional(comm::ParseRoute(*name)) : std::nullopt;
  });
}

}  // namespace paddle_ext::python
