#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/lamb_backend.h"
#include "kernels/cpu/mask.h"
#include "kernels/cpu/norm.h"
#include "runtime/device/device.h"
#include "runtime/distributed/process_group.h"

namespace paddle_ext {
namespace {

// A large output is usually fresh from the system, and its page faults cost several times what a
// kernel does. Only huge pages that lie wholly inside it are asked for, so no more memory is used.
// It is only advice, and may fail.
void PreferHugePages(void* output, int64_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  size_t size = bytes;
  if (output == nullptr || std::align(kHugePage, kHugePage, output, size) == nullptr) return;
  madvise(output, size / kHugePage * kHugePage, MADV_HUGEPAGE);
}

class CpuDevice final : public Device {
 public:
  using Device::Device;

  void Upload(void* to, const void* host, int64_t bytes) override { Copy(to, host, bytes); }
  void Download(void* host, const void* from, int64_t bytes) override { Copy(host, from, bytes); }
  void Copy(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0 && to != from) std::memcpy(to, from, bytes);
  }

  void Zero(Span to) override {
    PreferHugePages(to.data, to.bytes());  // large zeroed buffers are state that every step sweeps
    if (to.size > 0) std::memset(to.data, 0, to.bytes());
  }

  void CopyAll(const std::vector<Move>& moves) override {
    for (const Move& move : moves) Copy(move.to.data, move.from.data, move.to.bytes());
  }
  void Fill(float* to, int64_t size, float value) override { std::fill_n(to, size, value); }
  void Convert(Span to, Span from) override { cpu::Convert(to, from); }
  void Divide(Span values, int ranks) override {
    const void* source = values.data;
    cpu::Machine().loops().combine({&source, 1, values, nullptr, Reduction::kMean, ranks});
  }

  void PackMask(uint8_t* bits, const uint8_t* mask, int64_t size) override {
    cpu::PackMask(bits, mask, size);
  }
  void UnpackMask(uint8_t* mask, const uint8_t* bits, int64_t size) override {
    cpu::UnpackMask(mask, bits, size);
  }
  void ReplayDropout(Span to, Span from, const uint8_t* bits, float keep) override {
    cpu::ReplayDropout(to, from, bits, keep);
  }

  void Normalize(const norm::Forward& problem) override {
    PreferHugePages(problem.out, problem.x.bytes());
    cpu::Normalize(problem);
  }
  void Normalize(const norm::Backward& problem) override {
    PreferHugePages(problem.x_grad, problem.x.bytes());
    cpu::Normalize(problem);
  }

  Communicator* Group(int group_id) override { return GroupCommunicator(group_id); }
  comm::Route Explain(int group_id, const comm::Collective& call, std::string* reason) override {
    return GroupCommunicator(group_id)->Explain(call, reason);
  }
  void FinishCollectives() override {}
  void LeaveGroups() override {}  // its peers watch the process

  std::unique_ptr<lamb::Backend> MakeLambBackend(const lamb::Problem& problem) override {
    return cpu::MakeLambBackend(problem);
  }
  lamb::Range NewlySkipped(const lamb::Problem& problem) override {
    if (!*problem.found_inf || problem.skipped_steps == nullptr) return {};
    return {problem.skipped_steps[1], problem.skipped_steps[1] + 1};
  }
};

}  // namespace

std::unique_ptr<Device> DeviceOf(const phi::CPUContext& context) {
  return std::make_unique<CpuDevice>(context);
}

}  // namespace paddle_ext
