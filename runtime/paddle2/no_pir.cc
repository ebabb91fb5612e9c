// Paddle 2 ships no headers for PIR.
#include "runtime/python/bindings.h"

namespace paddle_ext::python {

py::list BuildPir(const OpDef& /*op*/, const py::tuple& /*inputs*/,
                  const py::tuple& /*attributes*/) {
  Fail<std::runtime_error>(
      "PIR needs Paddle 3, and this is Paddle 2. Use dygraph or the old IR, or install "
      "paddlepaddle-gpu 3.x from Paddle's own package index");
}

}  // namespace paddle_ext::python
