#include "runtime/op/memory_watch.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <utility>

#include "kernels/base/errors.h"
#include "runtime/device/device.h"
#include "runtime/device/tensors.h"
#include "runtime/op/kernel_checks.h"

namespace paddle_ext {
namespace {

constexpr int kNotWatching = -1;
std::atomic<int> watch_fill{kNotWatching};

struct Findings {
  std::mutex mutex;
  int64_t runs = 0;
  std::vector<StillFilled> outputs;
} findings;

// Memory of the device's, between two margins.
struct Fenced {
  phi::Allocator::AllocationPtr whole;
  int64_t margin;
  int64_t bytes;
  uint8_t fence;

  char* data() const { return static_cast<char*>(whole->ptr()) + margin; }
};

struct FencedAllocation final : phi::Allocation {
  explicit FencedAllocation(std::shared_ptr<Fenced> memory)
      : Allocation(memory->data(), memory->bytes, memory->whole->place()),
        fenced(std::move(memory)) {}

  std::shared_ptr<Fenced> fenced;
};

std::unique_ptr<Device> DeviceOfKernel([[maybe_unused]] const OpDef& op,
                                       [[maybe_unused]] const KernelDef& kernel,
                                       const phi::KernelContext& context) {
#ifdef PADDLE_EXT_WITH_GPU
  for (const KernelDef& each : op.gpu_kernels) {
    if (&each == &kernel) return DeviceOf(context.GetDeviceContext<phi::GPUContext>());
  }
#endif
  return DeviceOf(context.GetDeviceContext<phi::CPUContext>());
}

// One run of a kernel.
class Watch {
 public:
  Watch(std::unique_ptr<Device> device, uint8_t fill)
      : device_(std::move(device)), fill_(fill), enclosing_(std::exchange(current, this)) {}
  ~Watch() { current = enclosing_; }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  phi::Allocator::AllocationPtr Allocate(phi::Allocator* stock, int64_t bytes) {
    // Wide enough for a loop that runs twice too far, so that the process survives to report it.
    constexpr int64_t kStep = 1 << 16;
    const int64_t margin = std::min(bytes / kStep + 1, int64_t{256}) * kStep;
    // As a float it is tiny, so that adding to it shows. It differs for each fill.
    const auto fence = static_cast<uint8_t>(0x11 + fill_ / 16);
    std::vector<uint8_t> image(bytes + 2 * margin, fence);
    std::fill_n(image.begin() + margin, bytes, fill_);
    auto memory =
        std::make_shared<Fenced>(Fenced{stock->Allocate(image.size()), margin, bytes, fence});
    device_->Upload(memory->whole->ptr(), image.data(), static_cast<int64_t>(image.size()));
    allocated_.push_back(memory);
    return {new FencedAllocation(std::move(memory)), std::default_delete<phi::Allocation>()};
  }

  void Check(const OpDef& op, phi::KernelContext* context) const {
    std::vector<StillFilled> found;
    ForEachOutput(op, context, [&](const SlotDef& slot, int index, const phi::DenseTensor* tensor) {
      const auto* holder = dynamic_cast<const FencedAllocation*>(tensor->Holder().get());
      if (holder == nullptr) return;
      RequireMargins(*holder->fenced, "the output " + slot.Label(index));
      const bool is_new = std::count(allocated_.begin(), allocated_.end(), holder->fenced) != 0;
      // An intermediate output may be room that is only partly used.
      if (!is_new || slot.Is(kIntermediate) || !tensor->meta().is_contiguous()) return;
      found.push_back(
          {0, op.name, slot.Label(index), common::vectorize(tensor->dims()), Filled(*tensor)});
    });
    for (const auto& memory : allocated_) RequireMargins(*memory, "a tensor of its own");

    const std::scoped_lock lock(findings.mutex);
    ++findings.runs;
    for (StillFilled& output : found) {
      output.run = findings.runs;
      if (!output.elements.empty()) findings.outputs.push_back(std::move(output));
    }
  }

  static inline thread_local Watch* current = nullptr;

 private:
  std::vector<uint8_t> Read(const void* from, int64_t bytes) const {
    std::vector<uint8_t> copy(bytes);
    if (bytes > 0) device_->Download(copy.data(), from, bytes);
    return copy;
  }

  void RequireMargins(const Fenced& memory, const std::string& what) const {
    const auto reach = [&](const auto& farthest, const auto& end) {
      return end - std::find_if(farthest, end, [&](uint8_t byte) { return byte != memory.fence; });
    };
    const auto before = Read(memory.whole->ptr(), memory.margin);
    const auto after = Read(memory.data() + memory.bytes, memory.margin);
    const auto under = reach(before.begin(), before.end());
    const auto over = reach(after.rbegin(), after.rend());
    if (under == 0 && over == 0) return;
    Fail<std::runtime_error>("the kernel writes out of bounds, up to ", over != 0 ? over : under,
                             over != 0 ? " bytes past the end of " : " bytes before the start of ",
                             what, ", which has ", memory.bytes, " bytes");
  }

  std::vector<int64_t> Filled(const phi::DenseTensor& tensor) const {
    const auto size = static_cast<int64_t>(phi::SizeOf(tensor.dtype()));
    const auto bytes = Read(tensor.data(), BytesOf(tensor));
    std::vector<int64_t> elements;
    for (int64_t i = 0, count = tensor.numel(); i < count; ++i) {
      const auto element = bytes.begin() + i * size;
      if (std::count(element, element + size, fill_) == size) elements.push_back(i);
    }
    return elements;
  }

  std::unique_ptr<Device> device_;
  uint8_t fill_;
  Watch* enclosing_;
  std::vector<std::shared_ptr<Fenced>> allocated_;
};

// It stays in the context for good, since other threads may be using it, and passes on whatever
// does not come from a watched kernel.
class WatchedAllocator final : public phi::Allocator {
 public:
  explicit WatchedAllocator(phi::Allocator* stock) : stock_(stock) {}

  static void InstallIn(const phi::DeviceContext& context) {
    const std::scoped_lock lock(findings.mutex);
    auto* stock = const_cast<phi::Allocator*>(&context.GetAllocator());
    if (dynamic_cast<WatchedAllocator*>(stock) != nullptr) return;
    const_cast<phi::DeviceContext&>(context).SetAllocator(new WatchedAllocator(stock));
  }

  AllocationPtr Allocate(size_t bytes) override {
    Watch* const watch = Watch::current;
    if (watch == nullptr) return stock_->Allocate(bytes);
    // The host arena may have come between this allocator and an earlier one.
    const std::unique_ptr<Watch, void (*)(Watch*)> resume(
        std::exchange(Watch::current, nullptr), [](Watch* paused) { Watch::current = paused; });
    return watch->Allocate(stock_, static_cast<int64_t>(bytes));
  }

  bool IsAllocThreadSafe() const override { return stock_->IsAllocThreadSafe(); }

 private:
  phi::Allocator* stock_;
};

}  // namespace

std::vector<StillFilled> WatchMemory(std::optional<uint8_t> fill) {
  const std::scoped_lock lock(findings.mutex);
  watch_fill = fill ? *fill : kNotWatching;
  findings.runs = 0;
  return std::exchange(findings.outputs, {});
}

bool IsMemoryWatched() { return watch_fill.load(std::memory_order_relaxed) != kNotWatching; }

void RunWatched(const OpDef& op, const KernelDef& kernel, phi::KernelContext* context,
                const std::function<void()>& run) {
  WatchedAllocator::InstallIn(context->GetDeviceContext<phi::DeviceContext>());
  // NOLINTNEXTLINE(misc-const-correctness): the allocator changes it
  Watch watch(DeviceOfKernel(op, kernel, *context), static_cast<uint8_t>(watch_fill));
  run();
  watch.Check(op, context);
}

}  // namespace paddle_ext
