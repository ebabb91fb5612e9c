#include <dlfcn.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/base/errors.h"
#include "kernels/gpu/comm/group.h"
#include "kernels/gpu/comm/nccl.h"
#include "unittests/cuda/harness/bindings.h"
#include "unittests/cuda/harness/python_vendor.h"

namespace harness {
namespace {

using comm::Collective;

void* Load(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (library == nullptr) Fail<std::runtime_error>(dlerror());
  return library;
}

// What a rank needs to join a communicator of the real library.
struct Nccl {
  std::string library;
  std::string id;
  int rank;
  int size;
};

std::unique_ptr<gpu::Vendor> VendorOf(const py::object& vendor) {
  if (!py::isinstance<Nccl>(vendor)) return std::make_unique<PythonVendor>(vendor);
  const auto nccl = vendor.cast<Nccl>();
  return gpu::MakeNccl(Load(nccl.library), nccl.id, nccl.rank, nccl.size);
}

// During `body`, waits ask `interrupted`, as they ask Python whether Ctrl-C was pressed.
void Interruptibly(comm::Settings& settings, const py::function& body,
                   const py::function& interrupted) {
  static thread_local py::handle ask;
  ask = interrupted;
  settings.interrupted = [](comm::Clock::time_point) { return ask().cast<bool>(); };
  const auto forget = [](comm::Settings* used) { used->interrupted = nullptr; };
  const std::unique_ptr<comm::Settings, decltype(forget)> scope(&settings, forget);
  body();
}

Collective CallOf(const std::string& kind, const std::string& dtype,
                  const std::vector<int64_t>& shape, const std::string& reduction, int split_axis,
                  int concat_axis) {
  Collective call{comm::ParseKind(kind), comm::ParseElement(dtype),
                  comm::ParseReduction(reduction)};
  call.ndim = shape.size();
  call.split_axis = split_axis;
  call.concat_axis = concat_axis;
  std::copy(shape.begin(), shape.end(), call.dims.begin());
  return call;
}

}  // namespace

void BindCollectives(py::module_& module) {
  using gpu::GpuGroup;
  py::class_<Collective>(module, "Collective").def(py::init(&CallOf));
  py::class_<comm::Settings>(module, "Settings")
      .def(py::init())
      .def("set_timeout", [](comm::Settings& self, double value) { self.timeout_seconds = value; })
      .def("interruptibly", Interruptibly)
      .def("call_as",
           [](comm::Settings& self, uint32_t thread, bool for_optimizer) {
             self.caller = [=] { return comm::Caller{thread, 0, for_optimizer}; };
           })
      .def("force", [](comm::Settings& self, const std::optional<std::string>& route) {
        self.forced_route = route ? std::optional(comm::ParseRoute(*route)) : std::nullopt;
      });
  py::class_<Nccl>(module, "Nccl")
      .def(py::init<std::string, std::string, int, int>())
      .def_static("make_id", [](const std::string& library) {
        return py::bytes(gpu::MakeNcclId(Load(library)));
      });
  py::class_<GpuGroup>(module, "Group")
      .def(py::init([](const py::object& vendor, std::vector<int> names, comm::Settings* settings,
                       Address stream, int64_t outbox_bytes, int64_t staging_bytes) {
             return new GpuGroup(VendorOf(vendor), std::move(names), settings, StreamAt(stream),
                                 {outbox_bytes, staging_bytes});
           }),
           py::keep_alive<1, 4>())
      .def("run", [](GpuGroup& self, const Collective& call, Address input,
                     Address output) { self.Run(call, At(input), At(output)); })
      .def("reduce",
           [](GpuGroup& self, const PySpan& values, const std::string& reduction, int owner) {
             self.Reduce(SpanOf(values), comm::ParseReduction(reduction), owner);
           })
      .def("explain",
           [](GpuGroup& self, const Collective& call) {
             std::string reason;
             const std::string route = Name(self.Explain(call, &reason));
             return std::pair(route, reason);
           })
      .def("set_stream", [](GpuGroup& self, Address stream) { self.SetStream(StreamAt(stream)); })
      .def("synchronize", &GpuGroup::Synchronize)
      .def("close", &GpuGroup::Close);
  module.def("hold_aborts", [](bool held) { PythonVendor::aborts_are_held = held; });
  module.def("divide", [](const PySpan& values, int ranks, Address stream) {
    gpu::Divide(SpanOf(values), ranks, StreamAt(stream));
  });
}

}  // namespace harness
