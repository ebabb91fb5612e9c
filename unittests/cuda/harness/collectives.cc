#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "kernels/gpu/comm/group.h"
#include "kernels/gpu/memory.h"
#include "unittests/cuda/harness/bindings.h"
#include "unittests/cuda/harness/device.h"

namespace harness {
namespace {

using comm::Collective;

// Makes an abort last, as NCCL's does while any kernel runs.
std::atomic<bool> aborts_are_held{false};

// Ends the process after a minute, as the group might drop an exception.
template <typename Condition>
void SleepUntil(const Condition& condition) {
  const auto limit = comm::Clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    if (comm::Clock::now() > limit) std::terminate();
    std::this_thread::sleep_for(comm::kTick);
  }
}

// Forwards to a Python object. If that is `stuck`, a call hangs the stream until it is aborted, as
// NCCL does when its peers make another call or none. It may also have a `fault`:
// - "late_error": the same, and AsyncError reports it.
// - "blocking": a call blocks the host until it is aborted, as NCCL does when it connects.
class PythonVendor final : public gpu::Vendor {
 public:
  explicit PythonVendor(py::object target) : target_(std::move(target)) {}

  int rank() const override { return target_.attr("rank").cast<int>(); }
  int size() const override { return target_.attr("size").cast<int>(); }

  void Sum(const void* input, Span output, Stream stream) override {
    Forward("sum", stream, Of(input), Of(output.data), output.size, DtypeOf(output));
  }
  void SumScatter(const void* input, Span output, Stream stream) override {
    Forward("sum_scatter", stream, Of(input), Of(output.data), output.size, DtypeOf(output));
  }
  void AllGather(const void* input, void* output, int64_t bytes, Stream stream) override {
    Forward("all_gather", stream, Of(input), Of(output), bytes);
  }
  void Broadcast(void* buffer, int64_t bytes, Stream stream) override {
    Forward("broadcast", stream, Of(buffer), bytes);
  }
  void AllToAll(const void* input, int64_t input_stride, void* output, int64_t bytes,
                Stream stream) override {
    Forward("all_to_all", stream, Of(input), input_stride, Of(output), bytes);
  }
  std::string AsyncError() override { return broken_ ? "the network is down" : ""; }
  void Abort() noexcept override {
    __atomic_store_n(aborted_.get(), 1, __ATOMIC_RELAXED);
    SleepUntil([] { return !aborts_are_held; });
  }

 private:
  static Address Of(const void* pointer) { return reinterpret_cast<Address>(pointer); }
  static std::string DtypeOf(Span span) {
    return (IsInteger(span.element) ? "int" : "float") + std::to_string(8 * SizeOf(span.element));
  }

  bool aborted() const { return __atomic_load_n(aborted_.get(), __ATOMIC_RELAXED) != 0; }

  [[noreturn]] void BlockUntilAborted(Stream stream) const {
    gpu::Synchronize(stream);  // the emulator's GPUs run only while the host waits for them
    SleepUntil([&] { return aborted(); });
    throw std::runtime_error("the call was aborted");
  }

  template <typename... Arguments>
  void Forward(const char* name, Stream stream, const Arguments&... arguments) {
    if (aborted()) std::terminate();  // NCCL would use memory that it has freed
    const auto fault = py::getattr(target_, "fault", py::str()).cast<std::string>();
    if (fault == "blocking") BlockUntilAborted(stream);
    broken_ = fault == "late_error";
    if (broken_ || target_.attr("stuck").cast<bool>()) {
      Hang(aborted_.get(), stream);
    } else {
      target_.attr(name)(Of(stream), arguments...);
    }
  }

  py::object target_;
  gpu::Pinned<int> aborted_ = gpu::MakePinned<int>();
  std::atomic<bool> broken_{false};
};

// Asks `interrupted`, as a wait asks Python whether Ctrl-C was pressed.
void SynchronizeUnless(gpu::GpuGroup& group, comm::Settings& settings,
                       const py::function& interrupted) {
  static thread_local py::handle ask;
  ask = interrupted;
  settings.interrupted = [](comm::Clock::time_point) { return ask().cast<bool>(); };
  const auto forget = [](comm::Settings* used) { used->interrupted = nullptr; };
  const std::unique_ptr<comm::Settings, decltype(forget)> scope(&settings, forget);
  group.Synchronize();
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
      .def("force", [](comm::Settings& self, const std::optional<std::string>& route) {
        self.forced_route = route ? std::optional(comm::ParseRoute(*route)) : std::nullopt;
      });
  py::class_<GpuGroup>(module, "Group")
      .def(py::init([](py::object vendor, std::vector<int> names, comm::Settings* settings,
                       Address stream, int64_t outbox_bytes, int64_t staging_bytes) {
             return new GpuGroup(std::make_unique<PythonVendor>(std::move(vendor)),
                                 std::move(names), settings, StreamAt(stream),
                                 {outbox_bytes, staging_bytes});
           }),
           py::keep_alive<1, 4>())
      .def("run", [](GpuGroup& self, const Collective& call, Address input,
                     Address output) { self.Run(call, At(input), At(output)); })
      .def("explain",
           [](GpuGroup& self, const Collective& call) {
             std::string reason;
             const std::string route = Name(self.Explain(call, &reason));
             return std::pair(route, reason);
           })
      .def("set_stream", [](GpuGroup& self, Address stream) { self.SetStream(StreamAt(stream)); })
      .def("synchronize", &GpuGroup::Synchronize)
      .def("synchronize_unless", SynchronizeUnless)
      .def("close", &GpuGroup::Close);
  module.def("hold_aborts", [](bool held) { aborts_are_held = held; });
  module.def("divide", [](const PySpan& values, int ranks, Address stream) {
    gpu::Divide(SpanOf(values), ranks, StreamAt(stream));
  });
}

}  // namespace harness
