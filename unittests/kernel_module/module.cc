#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "general_loops.h"
#include "kernels/cpu/mask/mask.h"
#include "kernels/cpu/norm/norm.h"
#include "single_rank.h"

namespace py = pybind11;
using namespace paddle_ext;

namespace {

// bfloat16 travels as uint16.
Span SpanOf(py::array& array) {
  const Element element = array.itemsize() == 8         ? Element::kFloat64
                          : array.itemsize() == 4       ? Element::kFloat32
                          : array.dtype().kind() == 'f' ? Element::kFloat16
                                                        : Element::kBFloat16;
  return {array.mutable_data(), array.size(), element};
}

cpu::Machine MachineOf(int level, int threads) {
  return {static_cast<cpu::VectorLevel>(level), threads};
}

// Forward and backward. Arrays go by the names in norm::Forward and norm::Backward.
void Normalize(const py::dict& arrays, double epsilon, bool centred, int level, int threads) {
  const auto span = [&](const char* name) {
    if (!arrays.contains(name)) return Span{};
    auto array = arrays[name].cast<py::array>();
    return SpanOf(array);
  };
  const int64_t width = arrays["x"].cast<py::array>().shape(1);
  const norm::Problem problem{span("x"), width, span("scale"), epsilon, centred};
  const cpu::Machine machine = MachineOf(level, threads);
  cpu::Normalize(norm::Forward{problem, span("bias"), span("out").data}, machine);
  cpu::Normalize(norm::Backward{problem, span("out_grad").data, span("x_grad").data,
                                span("scale_grad"), span("bias_grad")},
                 machine);
}

}  // namespace

PYBIND11_MODULE(kernel_module, module) {
  module.def("best_level", [] { return static_cast<int>(cpu::BestVectorLevel()); });
  module.def("configured_threads", cpu::ConfiguredThreads);
  module.def("convert", [](py::array to, py::array from, int level) {
    cpu::Convert(SpanOf(to), SpanOf(from), 1, MachineOf(level, 1));
  });
  module.def("elements", [](py::array x, const py::array& y, py::array product, py::array root,
                            int level, int threads) {
    ElementsOnCpu(MachineOf(level, threads), SpanOf(x), y.data(), product.mutable_data(),
                  root.mutable_data());
  });
  module.def("rows", [](py::array x, const py::array& weight, py::array out, py::array totals,
                        int level, int threads) {
    RowsOnCpu(MachineOf(level, threads), SpanOf(x), weight.data(), out.mutable_data(),
              totals.mutable_data(), x.shape(0), x.shape(1));
  });
  module.def("replay_dropout", [](py::array to, py::array from, const py::array& bits, float keep,
                                  int level, int threads) {
    cpu::ReplayDropout(SpanOf(to), SpanOf(from), static_cast<const uint8_t*>(bits.data()), keep,
                       MachineOf(level, threads));
  });
  module.def("normalize", Normalize);
  module.def("stream", [](py::array to, const py::array& from, int level) {
    MachineOf(level, 1).loops().stream(to.mutable_data(), from.data(), to.nbytes());
  });
  module.def("combine", [](py::array to, const std::vector<py::array>& from,
                           const std::string& dtype, const std::string& reduction, int level) {
    std::vector<const void*> sources(from.size());
    for (size_t i = 0; i < from.size(); ++i) sources[i] = from[i].data();
    const Span output{to.mutable_data(), to.size(), comm::ParseElement(dtype)};
    const auto ranks = static_cast<int>(from.size());
    MachineOf(level, 1).loops().combine(
        {sources.data(), ranks, output, nullptr, comm::ParseReduction(reduction), ranks});
  });
  module.def(
      "plan_layout", [](const std::vector<int64_t>& sizes, const std::vector<bool>& half,
                        const std::vector<bool>& decayed, int alignment, int rank, int nranks) {
        std::vector<optim::ParamSpec> params(sizes.size());
        for (size_t i = 0; i < sizes.size(); ++i) params[i] = {sizes[i], half[i], decayed[i]};
        const optim::Layout layout = optim::PlanLayout(params, alignment, rank, nranks);
        return py::dict(
            py::arg("order") = layout.order, py::arg("offsets") = layout.offsets,
            py::arg("info") = layout.ParamInfo(),
            py::arg("shards") = std::vector{layout.fp32.shard.offsets, layout.half.shard.offsets},
            py::arg("totals") = std::vector{layout.fp32.size, layout.half.size});
      });
  py::class_<SingleRank>(module, "Lamb")
      .def(py::init([](const std::vector<int64_t>& sizes, py::array weights, py::array masters,
                       float clip, float epsilon) {
             return new SingleRank(sizes, SpanOf(weights),
                                   static_cast<float*>(masters.mutable_data()), clip, epsilon);
           }),
           py::keep_alive<1, 3>(), py::keep_alive<1, 4>())
      .def("step", [](SingleRank& self, py::array grads, int level,
                      int threads) { return self.Step(SpanOf(grads), MachineOf(level, threads)); })
      .def("moment1", &SingleRank::moment1);
}
