#include "kernels/gpu/comm/watchdog.h"

#include <utility>

#include "kernels/base/errors.h"

namespace paddle_ext::gpu {
namespace {

using comm::Clock;

std::string DescribeIfOverdue(Clock::time_point since, const comm::Settings& settings) {
  const double timeout = settings.timeout_seconds;
  if (std::chrono::duration<double>(Clock::now() - since - kGrace).count() < timeout) return "";
  return Concat("timed out after ", timeout, " s waiting for the other ranks",
                " (collectives.set_timeout changes the limit)");
}

}  // namespace

void WaitForPeers(const comm::Settings& settings, const std::function<bool()>& done) {
  constexpr std::chrono::milliseconds kEager{1};
  const Clock::time_point since = Clock::now();
  while (!done()) {
    if (Clock::now() - since < kEager) {
      std::this_thread::yield();  // NCCL queues from a thread that may need this core
      continue;
    }
    if (settings.interrupted != nullptr && settings.interrupted(since)) {
      Fail<std::runtime_error>("interrupted while waiting for the other ranks");
    }
    const std::string overdue = DescribeIfOverdue(since, settings);
    if (!overdue.empty()) Fail<std::runtime_error>(overdue);
    std::this_thread::sleep_for(kNap);
  }
}

Watchdog::Watchdog(Vendor* vendor, Report* report, const comm::Settings* settings)
    : vendor_(vendor), report_(report), settings_(settings), thread_([this] { Watch(); }) {}

Watchdog::~Watchdog() {
  Stop();
  thread_.join();
}

void Watchdog::Pass(const std::function<void()>& call) {
  {
    const std::scoped_lock lock(mutex_);
    if (cancelled_) return;
    in_call_ = true;
  }
  try {
    call();
    WaitForPeers(*settings_, [&] { return vendor_->Poll() || IsCancelled(); });
  } catch (...) {
    // A peer that gives up aborts too, and the vendor's error for that would hide the reason.
    if (EndCall(/*failed=*/true)) return;
    throw;
  }
  EndCall(/*failed=*/false);
}

bool Watchdog::IsCancelled() {
  const std::scoped_lock lock(mutex_);
  return cancelled_;
}

// Returns whether a failure was known already.
bool Watchdog::EndCall(bool failed) {
  std::unique_lock lock(mutex_);
  in_call_ = false;
  const bool known = cancelled_ || report_->failed();
  if (!known && !failed) return false;
  Cancel();
  lock.unlock();
  Stop();  // or an unfinished call could queue its work after the kernel that spoils it
  return known;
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
  wake_.notify_all();
  if (std::exchange(stopping_, true)) return;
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
    wake_.wait(lock, [&] { return !in_call_; });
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
  if (call == 0) return "";
  try {
    if (!in_call_) vendor_->Poll();
  } catch (const std::exception& error) {
    return error.what();
  }
  return DescribeIfOverdue(gpu_entered_, *settings_);
}

}  // namespace paddle_ext::gpu
