#pragma once

#include <cstdio>
#include <cstdlib>

namespace simt {

// For what would hang or be undefined on a GPU. Nothing can be thrown across a CUDA thread's stack.
[[noreturn]] inline void Fatal(const char* message) {
  std::fprintf(stderr, "simt: %s\n", message);
  std::abort();
}

}  // namespace simt
