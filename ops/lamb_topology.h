#pragma once

#include <vector>

#include "kernels/lamb/step.h"
#include "runtime/device.h"

namespace ext_ops {

// The process groups that `ring_ids` name, checked against the op's other attributes.
class LambGroups {
 public:
  LambGroups(paddle_ext::Device* device, const std::vector<int>& ring_ids, int rank, int nranks,
             bool hierarchical);

  const paddle_ext::lamb::Topology& topology() const { return topology_; }
  int shard() const { return topology_.shards != nullptr ? topology_.shards->rank() : 0; }
  int nshards() const { return topology_.shards != nullptr ? topology_.shards->size() : 1; }

  // Tells the problem whether it is a part of a model, and which of its parameters are copies.
  void DescribePart(paddle_ext::lamb::Problem* problem) const;

 private:
  paddle_ext::lamb::Topology topology_;
  std::vector<int> copies_;
};

}  // namespace ext_ops
