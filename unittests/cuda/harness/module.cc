#include <algorithm>
#include <map>
#include <vector>

#include "kernels/base/errors.h"
#include "kernels/gpu/convert.h"
#include "kernels/gpu/loss/loss.h"
#include "kernels/gpu/mask/mask.h"
#include "kernels/gpu/norm/norm.h"
#include "kernels/gpu/stream.h"
#include "unittests/cuda/harness/bindings.h"
#include "unittests/cuda/harness/device.h"
#include "unittests/cuda/harness/general_loops.h"

namespace harness {
namespace {

struct Buffer {
  gpu::DeviceMemory memory;
};

std::vector<gpu::Conversion> ConversionsOf(const std::vector<std::pair<PySpan, PySpan>>& pairs) {
  std::vector<gpu::Conversion> conversions;
  conversions.reserve(pairs.size());
  for (const auto& [to, from] : pairs) conversions.push_back({SpanOf(to), SpanOf(from)});
  return conversions;
}

void BindDevice(py::module_& module) {
  module.def("device_count", DeviceCount);
  module.def("describe_devices", DescribeDevices);
  module.def("use_device_of_rank", UseDeviceOfRank);
  module.def("create_stream", [] { return reinterpret_cast<Address>(CreateStream()); });
  for (const auto& [name, function] : {std::pair{"destroy_stream", &DestroyStream},
                                       {"synchronize", gpu::Synchronize},
                                       {"begin_capture", BeginCapture},
                                       {"end_capture", EndCapture}}) {
    module.def(name, [function = function](Address stream) { function(StreamAt(stream)); });
  }
  py::class_<Buffer>(module, "Buffer")
      .def(py::init([](int64_t bytes) { return Buffer{gpu::AllocateDevice(bytes)}; }))
      .def("free", [](Buffer& self) { self.memory.reset(); })
      .def_property_readonly("address", [](const Buffer& self) {
        return reinterpret_cast<Address>(self.memory.get());
      });
  for (const auto& [name, function] :
       {std::pair{"upload", &gpu::Upload}, {"download", gpu::Download}, {"copy", gpu::Copy}}) {
    module.def(name,
               [function = function](Address to, Address from, int64_t bytes, Address stream) {
                 function(At(to), At(from), bytes, StreamAt(stream));
               });
  }
}

void BindConversions(py::module_& module) {
  using Pairs = std::vector<std::pair<PySpan, PySpan>>;
  module.def("zero",
             [](const PySpan& to, Address stream) { gpu::Zero(SpanOf(to), StreamAt(stream)); });
  module.def("fill", [](const PySpan& to, float value, Address stream) {
    gpu::Fill(SpanOf(to), value, StreamAt(stream));
  });
  module.def("convert", [](const PySpan& to, const PySpan& from, Address stream) {
    gpu::Convert(SpanOf(to), SpanOf(from), StreamAt(stream));
  });
  module.def("add", [](const PySpan& to, const PySpan& from, Address stream) {
    gpu::Add(SpanOf(to), SpanOf(from), StreamAt(stream));
  });
  module.def("pack_workspace_bytes", [](const Pairs& pairs) {
    return BytesAskedBy(
        [&](const gpu::Scratch& scratch) { gpu::Pack(ConversionsOf(pairs), scratch, nullptr); });
  });
  module.def("pack", [](const Pairs& pairs, const PySpan& workspace, Address stream) {
    gpu::Pack(ConversionsOf(pairs), Lend(workspace), StreamAt(stream));
  });
}

// Arrays by their names in norm::Forward and norm::Backward, the width, epsilon, and `centred`.
using PyNorm = std::tuple<std::map<std::string, PySpan>, int64_t, double, bool>;

std::pair<norm::Forward, norm::Backward> ProblemsOf(const PyNorm& given) {
  const auto span = [&arrays = std::get<0>(given)](const char* name) {
    return arrays.count(name) > 0 ? SpanOf(arrays.at(name)) : Span{};
  };
  const norm::Problem problem{span("x"), std::get<1>(given), span("scale"), std::get<2>(given),
                              std::get<3>(given)};
  return {
      {problem, span("bias"), span("out").data},
      {problem, span("out_grad").data, span("x_grad").data, span("scale_grad"), span("bias_grad")}};
}

void BindNorms(py::module_& module) {
  module.def("norm_workspace_bytes", [](const PyNorm& given) {
    const auto [forward, backward] = ProblemsOf(given);
    const auto bytes_for = [](const auto& problem) {
      return BytesAskedBy(
          [&](const gpu::Scratch& scratch) { gpu::Normalize(problem, scratch, nullptr); });
    };
    return std::max(bytes_for(forward), bytes_for(backward));
  });
  module.def("norm_forward", [](const PyNorm& given, const PySpan& workspace, Address stream) {
    gpu::Normalize(ProblemsOf(given).first, Lend(workspace), StreamAt(stream));
  });
  module.def("norm_backward", [](const PyNorm& given, const PySpan& workspace, Address stream) {
    gpu::Normalize(ProblemsOf(given).second, Lend(workspace), StreamAt(stream));
  });
}

void BindMasks(py::module_& module) {
  for (const auto& [name, function] :
       {std::pair{"pack_mask", &gpu::PackMask}, {"unpack_mask", gpu::UnpackMask}}) {
    module.def(name, [function = function](Address to, Address from, int64_t size, Address stream) {
      function(At<uint8_t>(to), At<uint8_t>(from), size, StreamAt(stream));
    });
  }
  module.def("replay_dropout", [](const PySpan& to, const PySpan& from, Address bits, float keep,
                                  Address stream) {
    gpu::ReplayDropout(SpanOf(to), SpanOf(from), At<uint8_t>(bits), keep, StreamAt(stream));
  });
}

void BindLoss(py::module_& module) {
  module.def("softmax_slopes",
             [](const PySpan& logits, int64_t classes, Address bias, Address labels, Address losses,
                Address places, double smoothing, double floor, Address stream) {
               gpu::Run(loss::Softmax{SpanOf(logits), classes, At(bias), At<int64_t>(labels),
                                      At(losses), At<int64_t>(places), smoothing, floor},
                        StreamAt(stream));
             });
  module.def("move_rows", [](const PySpan& to, Address from, int64_t count, int64_t width,
                             Address to_rows, Address from_rows, Address scales, Address stream) {
    gpu::Run(loss::RowMove{SpanOf(to), At(from), count, width, At<int64_t>(to_rows),
                           At<int64_t>(from_rows), At(scales)},
             StreamAt(stream));
  });
  module.def("scale",
             [](const PySpan& to, const PySpan& from, double factor, bool adds, Address stream) {
               gpu::Run(loss::Scaling{SpanOf(to), SpanOf(from), factor, adds}, StreamAt(stream));
             });
}

void BindLoops(py::module_& module) {
  module.def("elements",
             [](const PySpan& x, Address y, Address product, Address root, Address stream) {
               ElementsOnGpu(StreamAt(stream), SpanOf(x), At(y), At(product), At(root));
             });
  module.def("copy_then_negate", [](const PySpan& x, Address copy, Address stream) {
    CopyThenNegateOnGpu(StreamAt(stream), SpanOf(x), At(copy));
  });
  module.def("rows", [](const PySpan& x, Address weight, Address out, Address totals, int64_t rows,
                        int64_t width, Address stream) {
    RowsOnGpu(StreamAt(stream), SpanOf(x), At(weight), At(out), At(totals), rows, width);
  });
}

void TranslateTypeError(std::exception_ptr error) {
  try {
    std::rethrow_exception(std::move(error));
  } catch (const TypeError& type_error) {
    py::set_error(PyExc_TypeError, type_error.what());
  }
}

}  // namespace
}  // namespace harness

PYBIND11_MODULE(harness, module) {
  pybind11::register_exception_translator(harness::TranslateTypeError);
  harness::BindDevice(module);
  harness::BindConversions(module);
  harness::BindLoops(module);
  harness::BindNorms(module);
  harness::BindMasks(module);
  harness::BindLoss(module);
  harness::BindCollectives(module);
  harness::BindOptimizer(module);
  if (harness::BindEmulator != nullptr) harness::BindEmulator(module);
}
