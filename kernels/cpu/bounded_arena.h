// The process's arena, and the rules for how many freed pages it may keep.
#pragma once

#include <cstddef>
#include <mutex>

#include "kernels/cpu/arena.h"

namespace paddle_ext::cpu {

// Clearing fresh pages can take a sixth of a training step, so a step's pages wait for the next.
// But beyond a small amount, they are kept only while the arena is in use, the process does not
// grow, and it has no limit on its memory. Safe for several threads.
class BoundedArena {
 public:
  // Never destroyed, since tensors outlive static objects.
  static BoundedArena& Instance();

  // It starts off, and a forked child finds it off again.
  void TurnOn();
  // Null if it is off, or if the system refuses.
  void* Take(size_t bytes);
  // With the size that it was taken with.
  void Give(void* block, size_t bytes);

 private:
  BoundedArena();
  void LimitSpare();
  bool StartWatching();
  void Watch(size_t ceiling);

  std::mutex mutex_;
  Arena arena_;
  bool on_ = false;
  bool watched_ = false;
  int idle_ticks_ = 0;
};

}  // namespace paddle_ext::cpu
