#include "kernels/gpu/lamb/alarm.h"

#include <cstring>

#include "kernels/base/errors.h"
#include "kernels/lamb/agreement.h"

namespace paddle_ext::gpu {

int64_t LambAlarm::skipped_in_a_row() const {
  return __atomic_load_n(&words_->skipped_in_a_row, __ATOMIC_RELAXED);
}

void LambAlarm::ThrowIfRaised() {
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
  using lamb::Difference;
  for (const Difference found :
       {Difference::kRefused, Difference::kRate, Difference::kSettings, Difference::kWeights}) {
    if (word == Encode(Cause::kRanksDiffer, static_cast<uint32_t>(found))) {
      Fail(Describe(found), ". This was found", kWhen);
    }
  }
}

}  // namespace paddle_ext::gpu
