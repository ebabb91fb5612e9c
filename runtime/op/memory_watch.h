// For check_op: finds kernels that write outside their outputs, or not to all of them.
//
// While the watch is on, what a kernel allocates comes filled with one byte, between two margins
// that are filled with another.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runtime/op/op_def.h"

namespace paddle_ext {

// The elements of an output that still hold the fill. That may be their value, so it takes a second
// run with another fill to tell.
struct StillFilled {
  int64_t run;  // counts the kernels since the fill was set
  std::string op;
  std::string output;
  std::vector<int64_t> shape;
  std::vector<int64_t> elements;
};

// No fill turns the watch off. Returns what it has found since the last call.
std::vector<StillFilled> WatchMemory(std::optional<uint8_t> fill);

bool IsMemoryWatched();

// Calls `run`, which runs the kernel, and throws if a margin has changed.
void RunWatched(const OpDef& op, const KernelDef& kernel, phi::KernelContext* context,
                const std::function<void()>& run);

}  // namespace paddle_ext
