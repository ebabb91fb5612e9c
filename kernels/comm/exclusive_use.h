#pragma once

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <thread>

#include "kernels/base/errors.h"
#include "kernels/comm/host/settings.h"

namespace paddle_ext::comm {

// A group's mutex. A second thread waits for its turn, as refusing it on this rank alone would
// leave its peers waiting. A call that is refused here has sent nothing.
class ExclusiveUse {
 public:
  explicit ExclusiveUse(const Settings& settings) : settings_(settings) {}

  void lock() {
    if (!TryToTake()) Wait();
  }
  void unlock() { user_.store({}, std::memory_order_release); }

 private:
  bool TryToTake() {
    std::thread::id nobody;
    return user_.compare_exchange_strong(nobody, std::this_thread::get_id(),
                                         std::memory_order_acquire, std::memory_order_relaxed);
  }

  // The call ahead has a deadline, so this needs none.
  void Wait() {
    if (user_.load(std::memory_order_relaxed) == std::this_thread::get_id()) {
      Fail<std::runtime_error>(
          "another collective is in progress on this group, and this call has interrupted it. Do "
          "not use the group in a signal handler");
    }
    for (const auto since = Clock::now(); !TryToTake();) {
      if (settings_.interrupted != nullptr && settings_.interrupted(since)) {
        Fail<std::runtime_error>("interrupted while waiting for another thread's collective");
      }
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  const Settings& settings_;
  std::atomic<std::thread::id> user_{std::thread::id()};
};

}  // namespace paddle_ext::comm
