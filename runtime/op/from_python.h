// What Python leaves for kernels, which run on threads that may not call it.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <unordered_map>

#include "paddle/phi/api/include/tensor.h"

namespace paddle_ext {

struct TensorSlot {
  paddle::Tensor tensor;  // may be undefined
  // May be empty. It waits for the GIL, so it is for a program whose caller has released that, and
  // must be called and destroyed without the mutex below.
  std::function<void(const paddle::Tensor&)> listener;
};

// Tensors, by number, for a program that is about to run. They can differ from run to run without
// being inputs of the program.
struct TensorSlots {
  std::mutex mutex;  // also held while a tensor is written, as two slots may have the same one
  std::unordered_map<int64_t, TensorSlot> tensors;
};

TensorSlots& TheTensorSlots();

// Becomes a RuntimeWarning in Python. Safe on any thread.
void Warn(const std::string& message);
void SetWarningHandler(void (*handler)(const std::string&));

}  // namespace paddle_ext
