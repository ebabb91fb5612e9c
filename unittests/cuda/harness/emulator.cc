#include "unittests/cuda/harness/bindings.h"
#include "unittests/simt/simt.h"

namespace harness {
namespace {

constexpr int kUnknownError = 999;  // cudaErrorUnknown

// Between emulated ranks, of which one runs at a time.
struct Semaphore {
  int count = 0;
};

void RunRanks(int ranks, const py::function& body) {
  const auto run = [&](int rank) {
    const py::gil_scoped_acquire acquire;
    body(rank);
  };
  simt::RunRanks(ranks, run, [](const auto& wait) {
    const py::gil_scoped_release release;
    wait();
  });
}

py::dict Counters() {
  const simt::Counters counters = simt::ReadCounters();
  return py::dict(py::arg("calls") = counters.calls, py::arg("launches") = counters.launches,
                  py::arg("copies") = counters.copies,
                  py::arg("synchronizations") = counters.synchronizations,
                  py::arg("allocations") = counters.allocations,
                  py::arg("on_default_stream") = counters.on_default_stream);
}

}  // namespace

void BindEmulator(py::module_& module) {
  py::module_ emulator = module.def_submodule("emulator");
  emulator.def("configure", simt::Configure);
  emulator.def("use_host_memory", simt::UseHostMemory);
  emulator.def("run_ranks", RunRanks);
  emulator.def("shared_bytes", simt::SharedBytes);
  emulator.def("counters", Counters);
  emulator.def("fail_after", simt::FailAfter, py::arg("calls"), py::arg("error") = kUnknownError);
  emulator.def("show_devices", simt::ShowDevices, py::arg("count"),
               py::arg("native_atomics") = true);
  emulator.def("deny_peer_access", simt::DenyPeerAccess);
  py::class_<Semaphore>(emulator, "Semaphore")
      .def(py::init())
      .def("release", [](Semaphore& self) { ++self.count; })
      .def("acquire", [](Semaphore& self) {
        simt::WaitUntil([&] { return self.count > 0; });
        --self.count;
      });
}

}  // namespace harness
