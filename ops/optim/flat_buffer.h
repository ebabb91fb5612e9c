// Keeps tensors as views of a flat buffer.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/device/device.h"
#include "runtime/op/kernel.h"

namespace ext_ops {

// A tensor, and the place in a flat buffer where it belongs.
struct Member {
  const phi::DenseTensor* input;
  phi::DenseTensor* output;  // its in-place output; null to only copy it
  const phi::DenseTensor* flat;
  int64_t begin;
  phi::DDim dims;
};

bool IsViewAt(const phi::DenseTensor& tensor, const phi::DenseTensor& flat, int64_t begin);

bool Overlaps(const phi::DenseTensor& tensor, const phi::DenseTensor& flat);

// Copies each member that has data into its place, and makes each with an output a view of that.
void Adopt(paddle_ext::Device* device, const std::vector<Member>& members);

// Throws unless each parameter has data, and is a different tensor from all the others.
void RequireDistinctParams(const std::vector<const phi::DenseTensor*>& params);

}  // namespace ext_ops
