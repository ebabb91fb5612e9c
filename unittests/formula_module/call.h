// A formula's call, from the arrays of unittests/support/formula_kernels.py.
#pragma once

#include <cstdint>

#include "kernels/formula/plan.h"

inline paddle_ext::formula::Call CallOf(const int64_t* numbers, const double* attributes) {
  paddle_ext::formula::Call call;
  call.reduces = *numbers++ != 0;
  call.attributes.assign(attributes, attributes + *numbers++);
  for (auto* arrays : {&call.inputs, &call.outputs}) {
    arrays->resize(*numbers++);
    for (paddle_ext::formula::Array& array : *arrays) {
      array.is_present = *numbers++ != 0;
      array.data = reinterpret_cast<void*>(*numbers++);  // NOLINT(performance-no-int-to-ptr)
      array.element = static_cast<paddle_ext::Element>(*numbers++);
      array.length.size = static_cast<int>(*numbers++);
      array.length.pieces = static_cast<int>(*numbers++);
      array.dims.resize(*numbers++);
      for (int64_t& size : array.dims) size = *numbers++;
    }
  }
  return call;
}
