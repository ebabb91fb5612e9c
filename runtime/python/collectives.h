#pragma once

#include <pybind11/pybind11.h>

namespace paddle_ext::python {

// The groups and settings of the collectives. The collectives themselves are ops.
void BindCollectives(pybind11::module_* module);

}  // namespace paddle_ext::python
