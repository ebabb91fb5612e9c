#pragma once

#include <vector>

#include "kernels/lamb/step.h"
#include "runtime/device/device.h"

namespace ext_ops {

// The process groups that the op names, checked against its other attributes.
class LambGroups {
 public:
  LambGroups(paddle_ext::Device* device, const std::vector<int>& ring_ids, int rank, int nranks,
             bool hierarchical, int part_group_id);

  const paddle_ext::lamb::Topology& topology() const { return topology_; }
  int shard() const { return topology_.shards != nullptr ? topology_.shards->rank() : 0; }
  int nshards() const { return topology_.shards != nullptr ? topology_.shards->size() : 1; }

  // Tells the problem which part of a model it is. The lists are the op's attributes.
  void DescribePart(const std::vector<int>& model_params, const std::vector<int>& copies,
                    paddle_ext::lamb::Problem* problem) const;

 private:
  paddle_ext::lamb::Topology topology_;
};

}  // namespace ext_ops
