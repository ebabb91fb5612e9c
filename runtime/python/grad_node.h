// Records an op in dygraph's autograd, as a node of the same kind as a built-in op's. A PyLayer
// would cost more than the whole call, and crashes when a retained graph is run again.
#pragma once

#include <memory>
#include <vector>

#include "runtime/python/arguments.h"

namespace phi {
class DenseTensor;
}

namespace paddle_ext::python {

class GradNode;

// Needs the GIL.
class [[gnu::visibility("hidden")]] Recording {
 public:
  Recording() = default;
  // Before the kernel runs, as that may overwrite an input.
  Recording(const OpDef& op, const Slots<py::handle>& inputs,
            const Slots<phi::DenseTensor*>& outputs, const std::vector<phi::Attribute>& attributes);

  // Whether a gradient is needed. If so, `Finish` needs the intermediate outputs too.
  explicit operator bool() const { return node_ != nullptr; }
  void Finish(const py::list& outputs);

 private:
  std::shared_ptr<GradNode> node_;
};

bool StopsGradient(py::handle tensor);

}  // namespace paddle_ext::python
