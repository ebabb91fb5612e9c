// The CUDA back end of optim::Step. Including this needs no CUDA header.
#pragma once

#include <cstdint>
#include <memory>

#include "kernels/gpu/workspace.h"
#include "kernels/optim/step.h"

namespace paddle_ext::gpu {

// What an optimizer's kernels tell the host, as nothing on the device can throw. A step that finds
// the learning rate or the loss scale unusable, or finds that the ranks differ, is skipped on every
// rank, as after an overflow, and leaves a complaint here.
struct StepStatus {
  struct Words {
    uint64_t complaint;  // an optim::Complaint, in one word so that the host never sees half of it
    int64_t skipped_in_a_row;
  };

  Pinned<Words> words = MakePinned<Words>();
  int64_t last_seen_skipped = 0;

  // As of the last step that has run, of those that count their skips. Does not wait.
  int64_t skipped_in_a_row() const {
    return __atomic_load_n(&words->skipped_in_a_row, __ATOMIC_RELAXED);
  }
};

// That of the optimizer whose step counter lies at `step`. It lives as long as the process.
StepStatus* StatusOf(const int64_t* step);

// A back end for one step of `problem`, which must outlive it. It only queues work on `stream`,
// and so must the step's communicators. It never waits, and has no device memory but `scratch`,
// whose size depends on the layout alone. `status` must live until the step has run. If an
// earlier step has left a complaint there, this throws it, once, and changes nothing else.
std::unique_ptr<optim::Backend> MakeBackend(const optim::Problem& problem, const Scratch& scratch,
                                            StepStatus* status, Stream stream);

}  // namespace paddle_ext::gpu
