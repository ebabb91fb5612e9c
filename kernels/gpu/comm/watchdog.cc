#include "kernels/gpu/comm/watchdog.h"

#include <algorithm>
#include <utility>

#include "kernels/errors.h"

namespace paddle_ext::gpu {

using comm::Clock;

std::string DescribeIfOverdue(Clock::time_point since, const comm::Settings& settings) {
  const double timeout = settings.timeout_seconds;
  if (std::chrono::duration<double>(Clock::now() - since - kGrace).count() < timeout) return "";
  return Concat("timed out after ", timeout, " s waiting for the other ranks",
                " (collectives.set_timeout changes the limit)");
}

Watchdog::Watchdog(Vendor* vendor, Report* report, const comm::Settings* settings)
    : vendor_(vendor), report_(report), settings_(settings), thread_([this] { Watch(); }) {}

Watchdog::~Watchdog() {
  Stop();
  thread_.join();
}

template <typename Call>
void Watchdog::Pass(const Call& call) {
  {
    const std::scoped_lock lock(mutex_);
    if (cancelled_) return;
    host_entered_ = Clock::now();
  }
  try {
    call();
  } catch (...) {
    // The error of an aborted call would hide why it was aborted.
    if (EndCall()) return;
    throw;
  }
  EndCall();
}

// Returns whether it was cancelled.
bool Watchdog::EndCall() {
  const std::scoped_lock lock(mutex_);
  host_entered_.reset();
  if (cancelled_) wake_.notify_all();
  return cancelled_;
}

void Watchdog::Sum(const void* input, Span output, Stream stream) {
  Pass([&] { vendor_->Sum(input, output, stream); });
}

void Watchdog::SumScatter(const void* input, Span output, Stream stream) {
  Pass([&] { vendor_->SumScatter(input, output, stream); });
}

void Watchdog::AllGather(const void* input, void* output, int64_t bytes, Stream stream) {
  Pass([&] { vendor_->AllGather(input, output, bytes, stream); });
}

void Watchdog::Broadcast(void* buffer, int64_t bytes, Stream stream) {
  Pass([&] { vendor_->Broadcast(buffer, bytes, stream); });
}

void Watchdog::AllToAll(const void* input, int64_t input_stride, void* output, int64_t bytes,
                        Stream stream) {
  Pass([&] { vendor_->AllToAll(input, input_stride, output, bytes, stream); });
}

std::string Watchdog::AsyncError() {
  const std::scoped_lock lock(mutex_);
  return error_;
}

void Watchdog::Abort() noexcept {
  {
    const std::scoped_lock lock(mutex_);
    Cancel();
  }
  Stop();
}

void Watchdog::Stop() noexcept {
  std::unique_lock lock(mutex_);
  if (std::exchange(stopping_, true)) return;
  wake_.notify_all();
  wake_.wait_for(lock, kGrace, [&] { return stopped_; });
}

// Before the vendor's abort, which leaves garbage to spoil and waits for our kernels to end.
void Watchdog::Cancel() {
  cancelled_ = true;
  report_->Cancel();
}

void Watchdog::Watch() {
  std::unique_lock lock(mutex_);
  while (!cancelled_ && !wake_.wait_for(lock, comm::kTick, [&] { return stopping_; })) {
    if (!report_->failed()) error_ = Inspect();
    if (report_->failed() || !error_.empty()) Cancel();
  }
  if (cancelled_) {
    // Aborting frees what a running call uses, so only a call that is blocked is aborted.
    wake_.wait_for(lock, kGrace, [&] { return !host_entered_; });
    lock.unlock();
    vendor_->Abort();
    lock.lock();
  }
  stopped_ = true;
  wake_.notify_all();
}

// An idle vendor is not asked: a peer that has finished and gone is no error.
std::string Watchdog::Inspect() {
  const uint64_t call = report_->call_in_vendor();
  const Clock::time_point now = Clock::now();
  if (std::exchange(gpu_call_, call) != call || call == 0) gpu_entered_ = now;
  if (call == 0 && !host_entered_) return "";
  if (std::string error = vendor_->AsyncError(); !error.empty()) return error;
  return DescribeIfOverdue(std::min(gpu_entered_, host_entered_.value_or(now)), *settings_);
}

}  // namespace paddle_ext::gpu
