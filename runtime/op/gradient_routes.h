// The tensors to which `route_gradient` adds in the traced backward pass that is about to run.
#pragma once

#include <cstdint>
#include <mutex>
#include <unordered_map>

#include "paddle/phi/api/include/tensor.h"

namespace paddle_ext {

struct GradientRoutes {
  std::mutex mutex;  // also held while adding, as two slots may have one tensor
  std::unordered_map<int64_t, paddle::Tensor> sums;
};

GradientRoutes& TheGradientRoutes();

}  // namespace paddle_ext
