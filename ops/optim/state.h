// Reads the layout back from the init op's outputs. They may have been loaded from a file or mixed
// up by the caller, and the kernels trust them with raw pointers, so everything is checked.
#pragma once

#include <vector>

#include "kernels/optim/layout.h"
#include "runtime/op/kernel.h"

namespace ext_ops {

struct LayoutTensors {
  const phi::DenseTensor& fused_param_offsets;
  const phi::DenseTensor& fp32_shard_fused_param_offsets;
  const phi::DenseTensor& fp16_shard_fused_param_offsets;
  const phi::DenseTensor& param_info;
  const phi::DenseTensor& param_order;
};

paddle_ext::optim::Layout ReadLayout(const LayoutTensors& tensors,
                                     const std::vector<const phi::DenseTensor*>& param, int rank,
                                     int nranks);

// Throws unless `tensor` has `size` elements of `dtype`. It may be absent when `size` is 0.
void RequireBuffer(const char* name, const phi::DenseTensor* tensor, phi::DataType dtype,
                   int64_t size);

// The same, but `tensor` may be just the buffer's tail (see buffer_tail). Returns all of it.
paddle::optional<phi::DenseTensor> WholeBuffer(const char* name, const phi::DenseTensor* tensor,
                                               phi::DataType dtype, int64_t size);

}  // namespace ext_ops
