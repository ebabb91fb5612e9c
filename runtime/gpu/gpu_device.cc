#include <exception>
#include <map>
#include <mutex>
#include <utility>

#include "kernels/gpu/comm/group.h"
#include "kernels/gpu/convert.h"
#include "kernels/gpu/runtime.h"
#include "paddle/phi/core/dense_tensor.h"
#include "runtime/device/device.h"
#include "runtime/distributed/process_group.h"
#include "runtime/gpu/nccl.h"

namespace paddle_ext {
namespace {

// Never destroyed: at exit, CUDA may be gone first.
struct Registry {
  std::mutex mutex;
  std::map<int, gpu::GpuGroup> groups;

  static Registry& Instance() {
    static auto* const registry = new Registry;
    return *registry;
  }
};

std::vector<gpu::GpuGroup*> AllGroups() {
  const std::scoped_lock lock(Registry::Instance().mutex);
  std::vector<gpu::GpuGroup*> groups;
  for (auto& [id, group] : Registry::Instance().groups) groups.push_back(&group);
  return groups;
}

class CudaDevice final : public GpuDevice {
 public:
  explicit CudaDevice(const phi::GPUContext& context)
      : GpuDevice(context), stream_(context.stream()) {
    // Our copy of the CUDA runtime is not Paddle's, so it is told too.
    gpu::Check(cudaSetDevice(context.GetPlace().GetDeviceId()), "select a GPU");
  }

  void Upload(void* to, const void* host, int64_t bytes) override {
    gpu::Upload(to, host, bytes, stream_);
  }
  void Download(void* host, const void* from, int64_t bytes) override {
    FinishCollectives();  // or we could read what a failed one left
    gpu::Download(host, from, bytes, stream_);
  }
  void Copy(void* to, const void* from, int64_t bytes) override {
    gpu::Copy(to, from, bytes, stream_);
  }
  void Zero(Span to) override { gpu::Zero(to, stream_); }

  void CopyAll(const std::vector<Move>& moves) override {
    if (moves.empty()) return;
    std::vector<gpu::Conversion> conversions;
    conversions.reserve(moves.size());
    for (const Move& move : moves) conversions.push_back({move.to, move.from});
    gpu::Pack(conversions, scratch(), stream_);
  }
  void Fill(float* to, int64_t size, float value) override {
    gpu::Fill({to, size, Element::kFloat32}, value, stream_);
  }
  void Convert(Span to, Span from) override { gpu::Convert(to, from, stream_); }
  void Add(Span to, Span from) override { gpu::Add(to, from, stream_); }
  void Divide(Span values, int ranks) override { gpu::Divide(values, ranks, stream_); }

  gpu::Stream stream() const override { return stream_; }
  // From Paddle's pool, which hands it out again only to work that comes later on the stream.
  gpu::Scratch scratch() override {
    return [this](int64_t bytes) -> Span {
      if (bytes == 0) return {};
      phi::DenseTensor& tensor = lent_.emplace_back();
      tensor.Resize({bytes});
      return {context().Alloc(&tensor, phi::DataType::UINT8), bytes, Element::kByte};
    };
  }

  gpu::GpuGroup* Group(int group_id) override {
    gpu::GpuGroup* group = Connected(group_id);
    group->SetStream(stream_);
    return group;
  }

  void FinishCollectives() override {
    // A failure is reported once, so that what is left can still be read.
    for (gpu::GpuGroup* group : AllGroups()) {
      if (!group->HasGivenUp()) group->Synchronize();
    }
  }
  void LeaveGroups() override {
    std::exception_ptr failure;
    for (gpu::GpuGroup* group : AllGroups()) {
      try {
        group->Close();
      } catch (...) {
        failure = failure ? failure : std::current_exception();
      }
    }
    if (failure) std::rethrow_exception(failure);
  }

 private:
  gpu::GpuGroup* Connected(int group_id) const {
    const std::scoped_lock lock(Registry::Instance().mutex);
    auto& groups = Registry::Instance().groups;
    if (const auto found = groups.find(group_id); found != groups.end()) return &found->second;
    auto nccl = TakeNccl(group_id);  // NOLINT(misc-const-correctness): it is moved
    const auto added = groups.try_emplace(group_id, std::move(nccl), GroupNames(group_id),
                                          &CollectiveSettings(), stream_);
    gpu::GpuGroup* group = &added.first->second;
    if (group_id == kAllRanks) group->ReserveForMainThread();
    return group;
  }

  gpu::Stream stream_;
  std::vector<phi::DenseTensor> lent_;
};

}  // namespace

std::unique_ptr<GpuDevice> DeviceOf(const phi::GPUContext& context) {
  return std::make_unique<CudaDevice>(context);
}

}  // namespace paddle_ext
