// Tensors that Python leaves, by number, for the kernels of a program that is about to run. They
// can differ from run to run without being inputs of the program.
#pragma once

#include <cstdint>
#include <mutex>
#include <unordered_map>

#include "paddle/phi/api/include/tensor.h"

namespace paddle_ext {

struct TensorSlots {
  std::mutex mutex;  // also held while a tensor is written, as two slots may have the same one
  std::unordered_map<int64_t, paddle::Tensor> tensors;
};

TensorSlots& TheTensorSlots();

}  // namespace paddle_ext
