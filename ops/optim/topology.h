#pragma once

#include <vector>

#include "kernels/optim/step.h"
#include "runtime/device/device.h"

namespace ext_ops {

// The op's attributes that say which ranks it works with.
struct RankSettings {
  const std::vector<int>& ring_ids;
  int rank;
  int nranks;
  bool hierarchical;
  int part_group_id;
  const std::vector<int>& model_params;
  const std::vector<int>& copies;
};

// The process groups that the op names, checked against its other attributes.
class StepGroups {
 public:
  StepGroups(paddle_ext::Device* device, const RankSettings& ranks);

  const paddle_ext::optim::Topology& topology() const { return topology_; }
  int shard() const { return topology_.shards != nullptr ? topology_.shards->rank() : 0; }
  int nshards() const { return topology_.shards != nullptr ? topology_.shards->size() : 1; }

  // Tells the problem which part of a model it is.
  void DescribePart(const RankSettings& ranks, paddle_ext::optim::Problem* problem) const;

 private:
  paddle_ext::optim::Topology topology_;
};

}  // namespace ext_ops
