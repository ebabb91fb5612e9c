#include "kernels/gpu/optim/alarm.h"

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "kernels/optim/complaint.h"

namespace paddle_ext::gpu {

int64_t StepAlarm::skipped_in_a_row() const {
  return __atomic_load_n(&words_->skipped_in_a_row, __ATOMIC_RELAXED);
}

optim::Range StepAlarm::NewlySkipped() {
  const int64_t now = skipped_in_a_row();
  const int64_t before = std::exchange(last_seen_skipped_, now);
  return {now < before ? 1 : before + 1, now + 1};
}

void StepAlarm::ThrowIfRaised() {
  const uint64_t word = __atomic_exchange_n(&words_->complaint, 0, __ATOMIC_RELAXED);
  optim::Complaint complaint;
  std::memcpy(static_cast<void*>(&complaint), &word, sizeof(word));
  if (complaint) Raise(complaint, " in an earlier step, which was skipped");
}

StepAlarm* AlarmOf(const int64_t* step) {
  static std::mutex mutex;
  // Never destroyed: at exit, CUDA may be gone first.
  static auto* const alarms = new std::map<const int64_t*, StepAlarm>;
  const std::scoped_lock lock(mutex);
  return &(*alarms)[step];
}

}  // namespace paddle_ext::gpu
