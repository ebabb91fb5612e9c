#include <algorithm>
#include <cstring>
#include <memory>

#include "kernels/cpu/convert.h"
#include "runtime/device/device.h"
#include "runtime/distributed/process_group.h"

namespace paddle_ext {
namespace {

class CpuDevice final : public Device {
 public:
  using Device::Device;

  void Upload(void* to, const void* host, int64_t bytes) override { Copy(to, host, bytes); }
  void Download(void* host, const void* from, int64_t bytes) override { Copy(host, from, bytes); }
  void Copy(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0 && to != from) std::memcpy(to, from, bytes);
  }

  void Zero(Span to) override {
    // Large zeroed buffers are state that every step sweeps.
    cpu::PreferHugePages(to.data, to.bytes());
    if (to.size > 0) std::memset(to.data, 0, to.bytes());
  }

  void CopyAll(const std::vector<Move>& moves) override {
    for (const Move& move : moves) Copy(move.to.data, move.from.data, move.to.bytes());
  }
  void Fill(float* to, int64_t size, float value) override { std::fill_n(to, size, value); }
  void Convert(Span to, Span from) override { cpu::Convert(to, from); }
  void Add(Span to, Span from) override { cpu::Add(to, from); }
  void Divide(Span values, int ranks) override {
    const void* source = values.data;
    cpu::Machine().loops().combine({&source, 1, values, nullptr, Reduction::kMean, ranks});
  }

  Communicator* Group(int group_id) override { return GroupCommunicator(group_id); }
  void FinishCollectives() override {}
  void LeaveGroups() override {}  // its peers watch the process
};

}  // namespace

std::unique_ptr<Device> DeviceOf(const phi::CPUContext& context) {
  return std::make_unique<CpuDevice>(context);
}

}  // namespace paddle_ext
