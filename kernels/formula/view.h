// What the code that is generated from a formula sees of a tensor, on either device.
//
// That code is a function of one Row, which kernels/cpu/formula/row.h and
// kernels/gpu/formula/row.cuh define. It makes a few passes over the row's columns. A row that the
// formula splits or joins has several pieces of equal size, and a pass visits the same column of
// all of them at once.
#pragma once

#include <cstdint>

#include "kernels/base/span.h"

namespace paddle_ext::formula {

enum class Access : uint8_t {
  kAbsent,    // an input of zeros, or an output that nobody wants
  kReal,      // in the type of the arithmetic
  kFloat16,   // converted
  kBFloat16,  // converted
  kAdded,     // an output that other rows add to as well
  kSingle,    // one element for the whole row. An output adds up its columns there
};

struct View {
  char* data;
  Access access;
  Element element;
};

}  // namespace paddle_ext::formula
