#include "runtime/host_allocator.h"

#include <pthread.h>

#include <mutex>

#include "kernels/cpu/arena.h"
#include "paddle/phi/core/allocator.h"
#include "runtime/paddle_symbols.h"
#include "runtime/places.h"

namespace paddle_ext {
namespace {

std::mutex arena_mutex;

class ArenaAllocator final : public phi::Allocator {
 public:
  explicit ArenaAllocator(phi::Allocator* stock) : stock_(stock) {}

  AllocationPtr Allocate(size_t bytes) override {
    void* block = bytes < kSmallest ? nullptr : Take(bytes);
    // When memory has run out, Paddle's allocator raises Paddle's error.
    if (block == nullptr) return stock_->Allocate(bytes);
    Count(static_cast<int64_t>(bytes));
    return {new phi::Allocation(block, bytes, phi::CPUPlace()),
            [this](phi::Allocation* allocation) { Give(allocation); }};
  }

  bool IsAllocThreadSafe() const override { return true; }

 private:
  static constexpr size_t kSmallest = 4 * cpu::Arena::kPage;

  static void Count(int64_t bytes) {
    paddle::memory::HostMemoryStatUpdate("Allocated", 0, bytes);
    paddle::memory::HostMemoryStatUpdate("Reserved", 0, bytes);
  }

  void* Take(size_t bytes) {
    const std::scoped_lock lock(arena_mutex);
    return arena_.Take(bytes);
  }

  void Give(phi::Allocation* allocation) {
    const std::unique_ptr<phi::Allocation> owned(allocation);
    Count(-static_cast<int64_t>(owned->size()));
    const std::scoped_lock lock(arena_mutex);
    arena_.Give(owned->ptr(), owned->size());
  }

  phi::Allocator* stock_;
  cpu::Arena arena_;
};

}  // namespace

void UseHostArena() {
  static std::once_flag once;
  std::call_once(once, [] {
    // A DataLoader forks, perhaps while another thread frees.
    const auto unlock = [] { arena_mutex.unlock(); };
    pthread_atfork([] { arena_mutex.lock(); }, unlock, unlock);
    phi::DeviceContext* context = ContextAt(phi::CPUPlace());
    // Never destroyed, since tensors outlive static objects.
    context->SetAllocator(
        new ArenaAllocator(const_cast<phi::Allocator*>(&context->GetAllocator())));
  });
}

}  // namespace paddle_ext
