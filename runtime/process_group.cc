#include "runtime/process_group.h"

#include "kernels/comm/host_communicator.h"
#include "kernels/errors.h"
#include "paddle/phi/core/distributed/collective/process_group.h"

namespace paddle_ext {
namespace {

namespace dist = phi::distributed;

phi::DenseTensor Borrow(Span span, phi::DataType dtype = phi::DataType::UINT8) {
  const auto size = static_cast<int64_t>(span.bytes() / phi::SizeOf(dtype));
  return {std::make_shared<phi::Allocation>(span.data, span.bytes(), phi::CPUPlace()),
          phi::DenseTensorMeta(dtype, common::make_ddim({size}))};
}

// Gloo is never given a half type: its float16 sum silently returns infinity.
class GroupCommunicator final : public HostCommunicator {
 public:
  explicit GroupCommunicator(dist::ProcessGroup* group) : group_(group) {}

  int rank() const override { return group_->GetRank(); }
  int size() const override { return group_->GetSize(); }

  void AllReduceSum(Span buffer) override {
    const bool wide = buffer.element == Element::kFloat64;
    phi::DenseTensor tensor =
        Borrow(buffer, wide ? phi::DataType::FLOAT64 : phi::DataType::FLOAT32);
    dist::AllreduceOptions options;
    options.reduce_op = dist::ReduceOp::SUM;
    group_->AllReduce(&tensor, tensor, options, /*sync_op=*/true)->Wait();
  }

  void AllGather(Span buffer) override {
    const int64_t part = buffer.size / size();
    const Span own = buffer.Part(rank() * part, part);
    phi::DenseTensor whole = Borrow(buffer);
    group_->AllGather(&whole, Borrow(own), /*offset=*/0, /*numel=*/-1, /*sync_op=*/true)->Wait();
  }

  void Broadcast(Span buffer, int root) override {
    phi::DenseTensor tensor = Borrow(buffer);
    dist::BroadcastOptions options;
    options.source_rank = root;
    group_->Broadcast(&tensor, tensor, options, /*sync_op=*/true)->Wait();
  }

 private:
  dist::ProcessGroup* group_;
};

}  // namespace

std::unique_ptr<Communicator> ProcessGroupCommunicator(int group_id) {
  dist::ProcessGroup* group = dist::ProcessGroupMapFromGid::getInstance()->get(group_id);
  if (group == nullptr) {
    Fail("there is no process group with id ", group_id,
         ". Call paddle.distributed.init_parallel_env() first, before paddle.enable_static()");
  }
  if (group->GetBackendName() != "GLOO") {
    Fail("process group ", group_id, " uses ", group->GetBackendName(),
         ", but tensors on the CPU need Gloo. Set PADDLE_DISTRI_BACKEND=gloo");
  }
  return std::make_unique<GroupCommunicator>(group);
}

}  // namespace paddle_ext
