#include "runtime/process_group.h"

#include "kernels/comm/host_communicator.h"
#include "kernels/errors.h"
#include "paddle/phi/core/distributed/collective/process_group.h"
#include "paddle/phi/core/distributed/store/store.h"
#include "paddle/phi/core/distributed/store/store_utils.h"

// Its header needs Gloo's, which the wheel leaves out.
namespace paddle::distributed {
class ProcessGroupGloo {  // NOLINT(misc-use-internal-linkage): Paddle defines it
 public:
  static std::shared_ptr<ProcessGroupGloo> CreateProcessGroupGloo(
      const std::shared_ptr<phi::distributed::Store>& store, int rank, int size, int group_id);
};
}  // namespace paddle::distributed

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

// Every group from paddle.distributed.new_group publishes its addresses under the same keys, so a
// fast rank can read the previous group's, and then fail or hang. Ours get keys of their own.
class PrefixedStore final : public dist::Store {
 public:
  explicit PrefixedStore(std::string prefix) : prefix_(std::move(prefix)) {}

  int64_t add(const std::string& key, int64_t value) override {
    return store_->add(prefix_ + key, value);
  }
  std::vector<uint8_t> get(const std::string& key) override { return store_->get(prefix_ + key); }
  bool check(const std::string& key) override { return store_->check(prefix_ + key); }
  void wait(const std::string& key) override { store_->wait(prefix_ + key); }
  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    store_->set(prefix_ + key, value);
  }

 private:
  std::string prefix_;
  std::shared_ptr<dist::Store> store_ = dist::CreateOrGetGlobalTCPStore();
};

}  // namespace

void CreateProcessGroup(int group_id, int rank, int size) {
  if (dist::ProcessGroupMapFromGid::getInstance()->has(group_id)) return;
  const auto store = std::make_shared<PrefixedStore>(Concat("paddle_ext/", group_id, "/"));
  // Paddle's map of groups does not own them, and they serve until the process ends.
  static auto* const groups = new std::vector<std::shared_ptr<void>>();
  groups->push_back(
      paddle::distributed::ProcessGroupGloo::CreateProcessGroupGloo(store, rank, size, group_id));
}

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
