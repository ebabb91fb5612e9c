#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "kernels/gpu/comm/report.h"
#include "kernels/gpu/comm/vendor.h"

namespace paddle_ext::gpu {

// The vendor's calls that are queued behind a failed one would wait for ever, and so would whoever
// waits for the stream. This aborts them, from a thread of its own.
class Watchdog {
 public:
  Watchdog(Vendor* vendor, const Report* report);
  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  // Hold this from reading the report until the last call of the vendor.
  std::unique_lock<std::mutex> Leash() { return std::unique_lock(mutex_); }
  // For any other failure. Not while leashed.
  void AbortVendor();

 private:
  void Watch();

  Vendor* vendor_;
  const Report* report_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool done_ = false;
  std::thread thread_;
};

}  // namespace paddle_ext::gpu
