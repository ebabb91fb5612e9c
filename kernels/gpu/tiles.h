// One launch covers many tensors: each is cut into tiles, and a block works on one tile. Sums are
// taken per tile and added in a fixed order, so they depend on neither the GPU nor the schedule.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "kernels/base/errors.h"
#include "kernels/gpu/shapes.h"
#include "kernels/gpu/workspace.h"

namespace paddle_ext::gpu {

constexpr int64_t kTileSize = shapes::kTile;

constexpr int TileSize(int64_t tensor_size, int64_t offset) {
  return static_cast<int>(tensor_size - offset < kTileSize ? tensor_size - offset : kTileSize);
}

constexpr int64_t CeilDiv(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }

inline int Blocks(int64_t count) {
  if (count > std::numeric_limits<int>::max()) Fail("the tensors are too large for one launch");
  return static_cast<int>(count);
}

struct TilePlace {
  int tensor;
  int64_t offset;  // in elements, within the tensor
};

struct Tiling {
  const int* first = nullptr;  // on the device: each tensor's first tile, and then `tiles`
  int tensors = 0;
  int tiles = 0;

  template <typename Tensor, typename SizeOfTensor>
  static Tiling Stage(const std::vector<Tensor>& all, const SizeOfTensor& size_of,
                      Workspace* workspace) {
    std::vector<int> first(all.size() + 1);
    for (size_t i = 0; i < all.size(); ++i) {
      first[i + 1] = Blocks(first[i] + CeilDiv(size_of(all[i]), kTileSize));
    }
    return {workspace->Stage(first), static_cast<int>(all.size()), first.back()};
  }

  constexpr TilePlace Find(int tile) const {
    int low = 0;
    for (int high = tensors; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      if (first[middle] <= tile) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return {low, (tile - first[low]) * kTileSize};
  }
};

}  // namespace paddle_ext::gpu
