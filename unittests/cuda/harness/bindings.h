#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <string>
#include <tuple>

#include "kernels/comm/collective.h"
#include "kernels/gpu/workspace.h"

namespace harness {

namespace py = pybind11;
using namespace paddle_ext;

// Python holds pointers and streams as integers, and a span as (address, size, dtype).
using Address = uintptr_t;
using PySpan = std::tuple<Address, int64_t, std::string>;

template <typename T = void>
T* At(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline gpu::Stream StreamAt(Address address) { return At<CUstream_st>(address); }

inline Span SpanOf(const PySpan& span) {
  return {At(std::get<0>(span)), std::get<1>(span), comm::ParseElement(std::get<2>(span))};
}

inline gpu::Scratch Lend(const PySpan& workspace) {
  return [span = SpanOf(workspace)](int64_t /*bytes*/) { return span; };
}

// How much scratch memory call(scratch) asks for. It is stopped there, before it queues anything.
template <typename Call>
int64_t BytesAskedBy(const Call& call) {
  struct Asked {
    int64_t bytes;
  };
  try {
    call([](int64_t bytes) -> Span { throw Asked{bytes}; });
  } catch (const Asked& asked) {
    return asked.bytes;
  }
  return 0;
}

void BindCollectives(py::module_& module);
// Null in a build for a GPU.
[[gnu::weak]] void BindEmulator(py::module_& module);
void BindOptimizer(const py::module_& module);

}  // namespace harness
