#pragma once

#include <pybind11/pybind11.h>

namespace paddle_ext::python {

// Copies between host and device, and the groups and settings of the collectives.
void BindDevices(pybind11::module_* module);

}  // namespace paddle_ext::python
