#pragma once

#include <cstdint>

#include "kernels/gpu/memory.h"

namespace paddle_ext::gpu {

// The learning rate and the loss scale are on the device, where nothing can throw. A step that
// finds one unusable, or finds that the ranks differ, is skipped on every rank, as after an
// overflow, and raises this alarm.
class LambAlarm {
 public:
  enum class Cause : uint8_t { kNone, kLearningRate, kLossScale, kRanksDiffer };

  // One word, so that the host never sees half of it.
  static constexpr uint64_t Encode(Cause cause, uint32_t value_bits) {
    return static_cast<uint64_t>(cause) << 32 | value_bits;
  }

  struct Words {
    uint64_t complaint;
    int64_t skipped_in_a_row;
  };

  Words* words() const { return words_.get(); }
  // As of the last step that has run, of those that count their skips. Does not wait.
  int64_t skipped_in_a_row() const;
  // And lowers it. Does not wait for steps that are still queued.
  void ThrowIfRaised();

 private:
  Pinned<Words> words_ = MakePinned<Words>();
};

}  // namespace paddle_ext::gpu
