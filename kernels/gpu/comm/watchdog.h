#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include "kernels/comm/host/settings.h"
#include "kernels/gpu/comm/report.h"
#include "kernels/gpu/comm/vendor.h"

namespace paddle_ext::gpu {

// The host's deadlines are this much later than a kernel's, which can name the peer.
constexpr std::chrono::seconds kGrace{1};
constexpr std::chrono::microseconds kNap{50};

// Polls until `done`. It throws at the host's deadline, or if the user interrupts.
void WaitForPeers(const comm::Settings& settings, const std::function<bool()>& done);

// The vendor waits for a lost peer for ever, and so would whoever waits for the stream. This passes
// calls on to it, and watches from a thread of its own. After a kernel's failure, an error of the
// vendor's or the deadline, it cancels the report, and aborts the vendor once no call is inside it.
// Later calls are dropped, so the caller must still queue SpoilIfFailed.
//
// The thread makes no call of CUDA's, as one could break another thread's capture of a graph.
class Watchdog {
 public:
  Watchdog(Vendor* vendor, Report* report, const comm::Settings* settings);
  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  int rank() const { return vendor_->rank(); }
  int size() const { return vendor_->size(); }

  // Makes one of the vendor's calls, and waits until its work is queued. If this throws, the vendor
  // has been aborted.
  template <typename Method, typename... Arguments>
  void Call(Method method, const Arguments&... arguments) {
    Pass([&] { (vendor_->*method)(arguments...); });
  }

  // What the thread has found, unless a kernel failed first.
  std::string AsyncError();
  // For a failure that the caller has found. It may be repeated.
  void Abort() noexcept;
  // Ends the watch. The vendor is aborted only if something has failed. Neither of these two waits
  // longer than kGrace, as the vendor's abort may wait for the kernels of another group.
  void Stop() noexcept;

 private:
  void Pass(const std::function<void()>& call);
  bool IsCancelled();
  bool EndCall(bool failed);
  void Cancel();
  void Watch();
  std::string Inspect();

  Vendor* vendor_;
  Report* report_;
  const comm::Settings* settings_;

  std::mutex mutex_;  // never held during a call that can block
  std::condition_variable wake_;
  bool stopping_ = false;
  bool stopped_ = false;
  bool cancelled_ = false;
  bool in_call_ = false;  // then the vendor is the caller's alone
  std::string error_;
  uint64_t gpu_call_ = 0;
  comm::Clock::time_point gpu_entered_;
  std::thread thread_;
};

}  // namespace paddle_ext::gpu
