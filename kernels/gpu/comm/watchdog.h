#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "kernels/comm/host/settings.h"
#include "kernels/gpu/comm/report.h"
#include "kernels/gpu/comm/vendor.h"

namespace paddle_ext::gpu {

// The host's deadlines are this much later than a kernel's, which can name the peer.
constexpr std::chrono::seconds kGrace{1};

// The error for a wait that began at `since`, or nothing while it is within the host's deadline.
std::string DescribeIfOverdue(comm::Clock::time_point since, const comm::Settings& settings);

// The vendor waits for a lost peer for ever, on the GPU or on the host, and so would whoever waits
// for the stream. This passes calls on to it, and watches from a thread of its own. After a
// kernel's failure, an error of the vendor's or the deadline, it cancels the report and aborts the
// vendor. Later calls are dropped, so the caller must still queue SpoilIfFailed.
//
// The thread makes no call of CUDA's, as one could break another thread's capture of a graph.
class Watchdog final : public Vendor {
 public:
  Watchdog(Vendor* vendor, Report* report, const comm::Settings* settings);
  ~Watchdog() override;
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  int rank() const override { return vendor_->rank(); }
  int size() const override { return vendor_->size(); }

  void Sum(const void* input, Span output, Stream stream) override;
  void SumScatter(const void* input, Span output, Stream stream) override;
  void AllGather(const void* input, void* output, int64_t bytes, Stream stream) override;
  void Broadcast(void* buffer, int64_t bytes, Stream stream) override;
  void AllToAll(const void* input, int64_t input_stride, void* output, int64_t bytes,
                Stream stream) override;

  // What the thread has found, unless a kernel failed first.
  std::string AsyncError() override;
  // For a failure that the caller has found. It may be repeated.
  void Abort() noexcept override;
  // Ends the watch. The vendor is aborted only if something has failed. Neither of these two waits
  // longer than kGrace, as the vendor's abort may wait for the kernels of another group.
  void Stop() noexcept;

 private:
  template <typename Call>
  void Pass(const Call& call);
  bool EndCall();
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
  std::string error_;
  std::optional<comm::Clock::time_point> host_entered_;
  uint64_t gpu_call_ = 0;
  comm::Clock::time_point gpu_entered_;
  std::thread thread_;
};

}  // namespace paddle_ext::gpu
