#pragma once

#include <semaphore.h>

#include <array>
#include <cstdint>
#include <deque>

#include "unittests/simt/device.h"
#include "unittests/simt/fiber.h"
#include "unittests/simt/grid.h"

namespace simt {

// Runs one block at a time, each CUDA thread on a fiber. It has an OS thread of its own only so
// that `__shared__` can mean thread_local: that thread runs just while the caller waits for it.
// It is never destroyed.
class Multiprocessor {
 public:
  explicit Multiprocessor(World* world);

  void Load(Grid* grid, unsigned block);
  bool loaded() const { return grid_ != nullptr; }
  bool CanAdvance() const { return loaded() && asleep_at_ != world_->news; }
  // Runs a few warps, each until it has to wait. Unloads the block if that ends it.
  void Advance();

  // The rest is for the running CUDA thread. Null on the host.
  static Multiprocessor* Running();
  Position position() const;
  bool Barrier(bool vote);
  uint64_t Shuffle(uint64_t value, int source_lane);
  void Sleep();
  void Yield();

 private:
  enum class State : uint8_t { kReady, kAsleep, kAtShuffle, kAtBarrier, kExited };

  struct Thread {
    Fiber fiber{RunThreads};
    State state = State::kExited;
    uint64_t news_at_waking = 0;
    uint64_t offered = 0;
    uint64_t received = 0;
    int source_lane = 0;
  };

  [[noreturn]] static void RunThreads();
  [[noreturn]] void Serve();
  void RunSomeWarps();
  void RunWarp(unsigned first);
  bool CompleteShuffle(unsigned first, unsigned lanes);
  bool CompleteBarrier();
  bool CanRun(const Thread& thread) const;
  unsigned Count(State state, unsigned first, unsigned threads) const;
  void Park(State state);

  World* world_;
  sem_t start_{};
  sem_t stop_{};
  Fiber* home_ = nullptr;
  std::deque<Thread> threads_;
  unsigned current_ = 0;

  Grid* grid_ = nullptr;
  unsigned block_ = 0;
  bool fresh_ = false;
  uint64_t asleep_at_ = 0;

  // Early threads reach the next barrier or exit before late ones have left the last, and must not
  // seem ordered before them. So consecutive ones use different edges.
  uint64_t barriers_passed_ = 0;
  std::array<OrderingEdge, 2> barrier_edges_;
  std::array<bool, 2> votes_{};
  uint64_t blocks_run_ = 0;
  std::array<OrderingEdge, 2> exit_edges_;  // the next block reuses the shared memory
};

}  // namespace simt
