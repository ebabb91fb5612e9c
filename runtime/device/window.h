#pragma once

#include <cstddef>
#include <memory>

#include "paddle/phi/core/allocator.h"

namespace paddle_ext {

// Part of another allocation, which it keeps alive. A view made by DenseTensor::Slice would hold
// the whole buffer and an offset instead: as_strided ignores that offset, numpy() copies the whole
// buffer, and a kernel that grows its output writes over the neighbours.
std::shared_ptr<phi::Allocation> WindowOf(std::shared_ptr<phi::Allocation> whole, size_t offset,
                                          size_t size);

}  // namespace paddle_ext
