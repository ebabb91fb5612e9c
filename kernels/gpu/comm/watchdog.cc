#include "kernels/gpu/comm/watchdog.h"

#include <utility>

#include "kernels/comm/host/settings.h"

namespace paddle_ext::gpu {

Watchdog::Watchdog(Vendor* vendor, const Report* report)
    : vendor_(vendor), report_(report), thread_([this] { Watch(); }) {}

Watchdog::~Watchdog() {
  {
    const auto lock = Leash();
    done_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Watchdog::AbortVendor() {
  const auto lock = Leash();
  if (!std::exchange(done_, true)) vendor_->Abort();
}

void Watchdog::Watch() {
  auto lock = Leash();
  while (!wake_.wait_for(lock, comm::kTick, [&] { return done_; })) {
    if (report_->failed() && !std::exchange(done_, true)) vendor_->Abort();
  }
}

}  // namespace paddle_ext::gpu
