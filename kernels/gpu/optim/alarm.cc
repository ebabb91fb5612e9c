#include "kernels/gpu/optim/alarm.h"

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "kernels/base/errors.h"
#include "kernels/optim/agreement.h"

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
  const auto cause = static_cast<Cause>(word >> 32);
  const auto value_bits = static_cast<uint32_t>(word);
  float value = 0;
  std::memcpy(&value, &value_bits, sizeof(value));
  constexpr const char* kWhen = " in an earlier step, which was skipped";
  if (cause == Cause::kLearningRate) {
    Fail("learning_rate must be finite, got learning_rate = ", value, kWhen);
  }
  if (cause == Cause::kLossScale) {
    Fail("global_scale must be positive and finite, got global_scale = ", value, kWhen);
  }
  using optim::Difference;
  for (const Difference found :
       {Difference::kRefused, Difference::kRate, Difference::kSettings, Difference::kWeights}) {
    if (word == Encode(Cause::kRanksDiffer, static_cast<uint32_t>(found))) {
      Fail(Describe(found), ". This was found", kWhen);
    }
  }
}

StepAlarm* AlarmOf(const int64_t* step) {
  static std::mutex mutex;
  // Never destroyed: at exit, CUDA may be gone first.
  static auto* const alarms = new std::map<const int64_t*, StepAlarm>;
  const std::scoped_lock lock(mutex);
  return &(*alarms)[step];
}

}  // namespace paddle_ext::gpu
