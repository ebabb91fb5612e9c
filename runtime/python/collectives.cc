#include "runtime/python/collectives.h"

#include <pybind11/stl.h>

#include "runtime/process_group.h"
#include "runtime/python/interrupt.h"
#include "runtime/warn.h"

namespace paddle_ext::python {
namespace {

namespace py = pybind11;

std::pair<std::string, std::string> ExplainRoute(int group_id, const std::string& kind,
                                                 const std::string& dtype, int64_t size,
                                                 const std::string& reduction) {
  const auto call =
      comm::Collective::Of(comm::ParseKind(kind), {nullptr, size, comm::ParseElement(dtype)},
                           comm::ParseReduction(reduction));
  try {
    const py::gil_scoped_release release;
    std::string reason;
    const comm::Route route = GroupCommunicator(group_id)->Explain(call, &reason);
    return {comm::Name(route), reason};
  } catch (...) {
    RaiseInterruption();
    throw;
  }
}

}  // namespace

void BindCollectives(py::module_* module) {
  comm::Settings& settings = CollectiveSettings();
  settings.warn = Warn;
  settings.interrupted = IsInterrupted;

  module->def("define_group", DefineGroup);
  module->def("explain_route", ExplainRoute);
  module->def("set_timeout", [&](double seconds) { settings.timeout_seconds = seconds; });
  module->def("force_route", [&](const std::optional<std::string>& name) {
    settings.forced_route = name ? std::optional(comm::ParseRoute(*name)) : std::nullopt;
  });
}

}  // namespace paddle_ext::python
