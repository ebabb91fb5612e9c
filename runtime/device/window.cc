#include "runtime/device/window.h"

#include <utility>

namespace paddle::memory::allocation {

// Paddle takes any holder on a GPU for one of these: `_share_cuda` reads `base_ptr_` after a
// dynamic_cast that it does not check. Older wheels cannot compile the header, so this repeats the
// name, by which casts go, and the first member. Paddle's allocators alone use the others.
// Hidden, so that neither class gets the other's destructor.
// NOLINTNEXTLINE(misc-use-internal-linkage): that would change the name
class [[gnu::visibility("hidden")]] Allocation : public phi::Allocation {
 public:
  Allocation(void* ptr, void* base_ptr, size_t size, const phi::Place& place)
      : phi::Allocation(ptr, size, place), base_ptr_(base_ptr) {}

  void* base_ptr_;  // of the block that the system gave
};

}  // namespace paddle::memory::allocation

namespace paddle_ext {
namespace {

using Based = paddle::memory::allocation::Allocation;

void* BaseOf(const phi::Allocation& allocation) {
  const auto* based = dynamic_cast<const Based*>(&allocation);
  return based != nullptr ? based->base_ptr_ : allocation.ptr();
}

class Window final : public Based {
 public:
  Window(std::shared_ptr<phi::Allocation> whole, size_t offset, size_t size)
      : Based(static_cast<char*>(whole->ptr()) + offset, BaseOf(*whole), size, whole->place()),
        whole_(std::move(whole)) {}

 private:
  std::shared_ptr<phi::Allocation> whole_;
};

}  // namespace

std::shared_ptr<phi::Allocation> WindowOf(std::shared_ptr<phi::Allocation> whole, size_t offset,
                                          size_t size) {
  return std::make_shared<Window>(std::move(whole), offset, size);
}

}  // namespace paddle_ext
