// How the weights of one layer travel together. Each is cut along one axis, as numpy.array_split
// cuts. A message has a segment for each rank, with room for the longest piece of every weight.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "runtime/op/meta.h"

namespace ext_ops {

// A weight as [outer, length, inner], which is cut along `length`.
struct WeightCut {
  int64_t outer = 1;
  int64_t length = 0;
  int64_t inner = 1;
  int64_t offset = 0;  // of its piece in a segment
};

struct LayerLayout {
  std::vector<WeightCut> cuts;
  int64_t segment = 0;  // in elements
  int ranks = 1;

  // `shapes` are those of the weights, or of any rank's pieces.
  LayerLayout(const std::vector<phi::DDim>& shapes, const std::vector<int>& axes,
              const std::vector<int64_t>& lengths, int nranks);

  int64_t Begin(const WeightCut& cut, int rank) const {
    return cut.length / ranks * rank + std::min<int64_t>(cut.length % ranks, rank);
  }
  int64_t Length(const WeightCut& cut, int rank) const {
    return Begin(cut, rank + 1) - Begin(cut, rank);
  }
};

template <typename Tensor>
std::vector<phi::DDim> ShapesOf(const std::vector<const Tensor*>& tensors) {
  std::vector<phi::DDim> shapes;
  shapes.reserve(tensors.size());
  for (const Tensor* tensor : tensors) shapes.push_back(tensor->dims());
  return shapes;
}

}  // namespace ext_ops
