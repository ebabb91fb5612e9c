#pragma once

#include <atomic>
#include <stdexcept>

#include "kernels/errors.h"

namespace paddle_ext::comm {

// Of a group. A call that is refused here has sent nothing.
class ExclusiveUse {
 public:
  explicit ExclusiveUse(std::atomic<bool>* busy) : busy_(*busy) {
    if (busy_.exchange(true, std::memory_order_acquire)) {
      Fail<std::runtime_error>(
          "another collective is in progress on this group, and concurrent calls have no order "
          "that all ranks agree on. Give each thread a group of its own");
    }
  }
  ~ExclusiveUse() { busy_.store(false, std::memory_order_release); }
  ExclusiveUse(const ExclusiveUse&) = delete;
  ExclusiveUse& operator=(const ExclusiveUse&) = delete;

 private:
  std::atomic<bool>& busy_;
};

}  // namespace paddle_ext::comm
