#include <mutex>

#include "kernels/cpu/bounded_arena.h"
#include "paddle/phi/core/allocator.h"
#include "runtime/abi/paddle_symbols.h"
#include "runtime/device/places.h"

namespace paddle_ext {
namespace {

class ArenaAllocator final : public phi::Allocator {
 public:
  explicit ArenaAllocator(phi::Allocator* stock) : stock_(stock) {}

  AllocationPtr Allocate(size_t bytes) override {
    void* block = bytes < kSmallest ? nullptr : cpu::BoundedArena::Instance().Take(bytes);
    // When memory has run out, Paddle's allocator raises Paddle's error.
    if (block == nullptr) return stock_->Allocate(bytes);
    Count(static_cast<int64_t>(bytes));
    return {new phi::Allocation(block, bytes, phi::CPUPlace()), Give};
  }

  bool IsAllocThreadSafe() const override { return true; }

 private:
  static constexpr size_t kSmallest = 4 * cpu::Arena::kPage;

  static void Count(int64_t bytes) {
    paddle::memory::HostMemoryStatUpdate("Allocated", 0, bytes);
    paddle::memory::HostMemoryStatUpdate("Reserved", 0, bytes);
  }

  static void Give(phi::Allocation* allocation) {
    const std::unique_ptr<phi::Allocation> owned(allocation);
    Count(-static_cast<int64_t>(owned->size()));
    cpu::BoundedArena::Instance().Give(owned->ptr(), owned->size());
  }

  phi::Allocator* stock_;
};

}  // namespace

void UseHostArena() {
  static std::once_flag once;
  std::call_once(once, [] {
    phi::DeviceContext* context = ContextAt(phi::CPUPlace());
    // Never destroyed, since tensors outlive static objects.
    context->SetAllocator(
        new ArenaAllocator(const_cast<phi::Allocator*>(&context->GetAllocator())));
  });
  cpu::BoundedArena::Instance().TurnOn();
}

}  // namespace paddle_ext
