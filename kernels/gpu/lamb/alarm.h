#pragma once

#include <cstdint>

#include "kernels/gpu/pinned.h"

namespace paddle_ext::gpu {

// The learning rate and the loss scale are on the device, where nothing can throw. A step that
// finds one unusable is skipped on every rank, as after an overflow, and raises this alarm.
class LambAlarm {
 public:
  enum class Cause : uint8_t { kNone, kLearningRate, kLossScale };

  // One word, so that the host never sees half of it.
  static constexpr uint64_t Encode(Cause cause, uint32_t value_bits) {
    return static_cast<uint64_t>(cause) << 32 | value_bits;
  }

  uint64_t* word() const { return word_.get(); }
  // And lowers it. Does not wait for steps that are still queued.
  void ThrowIfRaised();

 private:
  Pinned<uint64_t> word_ = MakePinned<uint64_t>();
};

}  // namespace paddle_ext::gpu
