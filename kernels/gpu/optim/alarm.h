#pragma once

#include <cstdint>

#include "kernels/gpu/memory.h"
#include "kernels/optim/layout.h"

namespace paddle_ext::gpu {

// The learning rate and the loss scale are on the device, where nothing can throw. A step that
// finds one unusable, or finds that the ranks differ, is skipped on every rank, as after an
// overflow, and raises this alarm.
class StepAlarm {
 public:
  struct Words {
    uint64_t complaint;  // an optim::Complaint, in one word so that the host never sees half of it
    int64_t skipped_in_a_row;
  };

  Words* words() const { return words_.get(); }
  // As of the last step that has run, of those that count their skips. Does not wait.
  int64_t skipped_in_a_row() const;
  // The values of that count since the last call.
  optim::Range NewlySkipped();
  // Throws if it is raised, and lowers it. Does not wait for steps that are still queued.
  void ThrowIfRaised();

 private:
  Pinned<Words> words_ = MakePinned<Words>();
  int64_t last_seen_skipped_ = 0;
};

// That of the optimizer whose step counter lies at `step`. It lives as long as the process.
StepAlarm* AlarmOf(const int64_t* step);

}  // namespace paddle_ext::gpu
